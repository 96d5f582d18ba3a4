//! An append-only file of JSON records that tolerates truncation at any byte.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tunnel_types::{Error, Result};

pub(super) struct RecordLog {
    path: PathBuf,
    /// `None` for a read-only log, which discards appended records.
    file: Option<File>,
}

impl RecordLog {
    pub(super) fn open(path: PathBuf, is_writable: bool) -> Result<Self> {
        let file = is_writable
            .then(|| File::options().create(true).append(true).open(&path))
            .transpose()
            .map_err(|cause| Error::io(path.display(), cause))?;
        Ok(Self { path, file })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// The record survives a process crash, and after [`Self::sync`] also a power loss.
    pub(super) fn append(&self, record: &impl Serialize) -> Result<()> {
        self.with_writable_file(|mut file| {
            // The line break comes first, so that a truncated record never corrupts the next one.
            let mut line = Vec::with_capacity(256);
            line.push(b'\n');
            serde_json::to_writer(&mut line, record)?;
            file.write_all(&line)
        })
    }

    pub(super) fn sync(&self) -> Result<()> {
        self.with_writable_file(File::sync_data)
    }

    /// Visits every complete record, oldest first. A missing file is an empty log.
    pub(super) fn replay<T: DeserializeOwned>(&self, mut visit: impl FnMut(T)) -> Result<()> {
        let convert_error = |cause| Error::io(self.path.display(), cause);
        let file = match File::open(&self.path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(()),
            result => result.map_err(convert_error)?,
        };
        for line in BufReader::new(file).split(b'\n') {
            if let Ok(record) = serde_json::from_slice(&line.map_err(convert_error)?) {
                visit(record);
            }
        }
        Ok(())
    }

    fn with_writable_file(&self, operation: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        self.file
            .as_ref()
            .map_or(Ok(()), operation)
            .map_err(|cause| Error::io(self.path.display(), cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_records(log: &RecordLog) -> Vec<String> {
        let mut records = Vec::new();
        log.replay(|record| records.push(record)).unwrap();
        records
    }

    #[test]
    fn truncated_record_does_not_affect_its_neighbors() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("log");
        let last_record = "\n\"second\"";
        for length in 0..last_record.len() {
            std::fs::write(&path, format!("\n\"first\"{}", &last_record[..length])).unwrap();
            let log = RecordLog::open(path.clone(), true).unwrap();
            log.append(&"third").unwrap();
            assert_eq!(read_records(&log), ["first", "third"]);
        }
    }

    #[test]
    fn read_only_log_creates_no_file() {
        let directory = tempfile::tempdir().unwrap();
        let log = RecordLog::open(directory.path().join("log"), false).unwrap();
        log.append(&"discarded").unwrap();
        assert!(read_records(&log).is_empty());
        assert!(!log.path().exists());
    }
}
