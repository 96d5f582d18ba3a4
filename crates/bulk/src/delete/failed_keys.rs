//! Reports keys that were not deleted: immediately as notices, and durably in a CSV file that can
//! be the input of another job.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use tunnel_jobs::MessageRenderer;
use tunnel_runtime::progress::Progress;
use tunnel_store::s3::S3Object;
use tunnel_types::{Error, Result};

pub(super) const FAILED_FILE_HEADER: [&str; 3] = ["key", "version", "error"];
const MAX_NOTICE_COUNT: usize = 20;

/// Sends one notice for each of the first keys that fail.
pub(super) struct FailureNotifier {
    progress: Progress,
    reported_keys: Mutex<BTreeSet<String>>,
}

impl FailureNotifier {
    pub(super) fn new(progress: Progress) -> Self {
        Self {
            progress,
            reported_keys: Mutex::default(),
        }
    }

    pub(super) fn report_failures(&self, failures: &[(S3Object, Error)]) {
        let mut reported_keys = self.reported_keys.lock();
        for (object, error) in failures {
            let message = match reported_keys.len() {
                ..MAX_NOTICE_COUNT => format!("cannot delete \"{}\": {error}", object.key),
                MAX_NOTICE_COUNT => "further keys that cannot be deleted are only counted".into(),
                _ => return,
            };
            if reported_keys.insert(object.key.clone()) {
                self.progress.send_notice(message);
            }
        }
    }
}

/// The CSV file of failed keys. It is created at the first failure.
pub(super) struct FailedKeysFile {
    /// `None` discards all failures.
    path: Option<PathBuf>,
    /// The length at the last sync, initially the length in the journal.
    synced_bytes: u64,
    writer: Option<csv::Writer<File>>,
    render_message: Option<MessageRenderer>,
}

impl FailedKeysFile {
    pub(super) fn new(
        path: Option<PathBuf>,
        synced_bytes: u64,
        render_message: Option<MessageRenderer>,
    ) -> Self {
        Self {
            path,
            synced_bytes,
            writer: None,
            render_message,
        }
    }

    pub(super) fn append_failures(&mut self, failures: &[(S3Object, Error)]) -> Result<()> {
        let Some(path) = self.path.as_ref().filter(|_| !failures.is_empty()) else {
            return Ok(());
        };
        let convert_error = |cause| Error::io(path.display(), cause);
        let writer = match &mut self.writer {
            Some(writer) => writer,
            None => {
                let writer = open_writer(path, self.synced_bytes).map_err(convert_error)?;
                self.writer.insert(writer)
            }
        };
        for (object, error) in failures {
            let version_id = object.version_id.as_deref().unwrap_or_default();
            let message = match &self.render_message {
                Some(render_message) => render_message(error.message()),
                None => error.message().to_owned(),
            };
            writer
                .write_record([&object.key, version_id, &message])
                .map_err(|cause| convert_error(cause.into()))?;
        }
        Ok(())
    }

    /// Removes every record that this run wrote.
    pub(super) fn clear(&mut self) -> Result<()> {
        self.synced_bytes = 0;
        if self.writer.take().is_some()
            && let Some(path) = &self.path
        {
            File::create(path).map_err(|cause| Error::io(path.display(), cause))?;
        }
        Ok(())
    }

    /// Makes the file durable and returns its length.
    pub(super) fn sync(&mut self) -> Result<u64> {
        if let Some(writer) = &mut self.writer
            && let Some(path) = &self.path
        {
            self.synced_bytes =
                sync_writer(writer).map_err(|cause| Error::io(path.display(), cause))?;
        }
        Ok(self.synced_bytes)
    }

    /// Returns the path if the file has any synced record.
    pub(super) fn get_path_if_written(&self) -> Option<PathBuf> {
        self.path.clone().filter(|_| self.synced_bytes > 0)
    }
}

/// Truncates the file to `synced_bytes`: later records belong to batches that will be repeated.
fn open_writer(path: &Path, synced_bytes: u64) -> io::Result<csv::Writer<File>> {
    let file = File::options().create(true).append(true).open(path)?;
    file.set_len(synced_bytes)?;
    let mut writer = csv::Writer::from_writer(file);
    if synced_bytes == 0 {
        writer.write_record(FAILED_FILE_HEADER)?;
    }
    Ok(writer)
}

fn sync_writer(writer: &mut csv::Writer<File>) -> io::Result<u64> {
    writer.flush()?;
    writer.get_ref().sync_all()?;
    writer.get_ref().seek(SeekFrom::End(0))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use tunnel_types::error;

    use super::*;

    fn make_failure(key: &str) -> (S3Object, Error) {
        let object = S3Object {
            key: key.into(),
            version_id: Some("v1".into()),
            ..S3Object::default()
        };
        (object, error!(Storage, "AccessDenied"))
    }

    #[test]
    fn resumed_job_drops_records_after_the_journaled_length() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("failed.csv");
        let mut file = FailedKeysFile::new(Some(path.clone()), 0, None);
        file.append_failures(&[]).unwrap();
        assert_eq!(file.sync(), Ok(0));
        assert_eq!(file.get_path_if_written(), None);
        assert!(!path.exists());

        file.append_failures(&[make_failure("a,b")]).unwrap();
        let synced_bytes = file.sync().unwrap();
        file.append_failures(&[make_failure("repeated")]).unwrap();
        drop(file);

        let mut file = FailedKeysFile::new(Some(path.clone()), synced_bytes, None);
        file.append_failures(&[make_failure("c")]).unwrap();
        file.sync().unwrap();
        assert_eq!(
            std::fs::read_to_string(path).unwrap(),
            "key,version,error\n\"a,b\",v1,AccessDenied\nc,v1,AccessDenied\n"
        );
    }

    #[test]
    fn notices_are_limited() {
        let notice_count = Arc::new(AtomicUsize::new(0));
        let counter = notice_count.clone();
        let notifier = FailureNotifier::new(Progress::new(move |_| {
            counter.fetch_add(1, Ordering::Relaxed);
        }));
        notifier.report_failures(&vec![make_failure("a"); 50]);
        assert_eq!(notice_count.load(Ordering::Relaxed), 1);
        let failures = Vec::from_iter((0..50).map(|index| make_failure(&index.to_string())));
        notifier.report_failures(&failures);
        assert_eq!(notice_count.load(Ordering::Relaxed), MAX_NOTICE_COUNT + 1);
    }
}
