//! Numbers the records of a key file, so that a resumed job skips those already processed.

use futures::executor::block_on;
use tunnel_types::{Result, bail};

use crate::delete::batch::KeyBatcher;
use crate::delete::summary::SourcePosition;

/// A position in an input of one or more files, ordered by file first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct RecordPosition {
    file_index: usize,
    record_count: u64,
}

/// One record of a key file.
#[derive(Default)]
pub(super) struct KeyRecord<'a> {
    pub(super) key: &'a [u8],
    pub(super) version_id: Option<&'a [u8]>,
    pub(super) size_bytes: Option<u64>,
}

impl<'a> KeyRecord<'a> {
    pub(super) fn from_key(key: &'a [u8]) -> Self {
        Self {
            key,
            ..Self::default()
        }
    }
}

/// Passes records to a [`KeyBatcher`] from a blocking thread.
pub(super) struct RecordSink {
    batcher: KeyBatcher,
    include_versions: bool,
    fingerprint: String,
    position: RecordPosition,
    /// Records up to and including this position were processed by an earlier run.
    resume_position: RecordPosition,
    file_count: usize,
}

impl RecordSink {
    /// Fails with `Conflict` if `start` was recorded for an input with another fingerprint. A pipe
    /// has an empty fingerprint and is always read from its start.
    pub(super) fn new(
        batcher: KeyBatcher,
        include_versions: bool,
        fingerprint: String,
        start: SourcePosition,
    ) -> Result<Self> {
        let mut resume_position = RecordPosition::default();
        if let SourcePosition::Records {
            fingerprint: saved_fingerprint,
            file_index,
            record_count,
        } = start
        {
            if saved_fingerprint != fingerprint {
                bail!(
                    Conflict,
                    "the file changed after this job started, so the job cannot resume; run it again to start from the first key"
                );
            }
            if !fingerprint.is_empty() {
                resume_position = RecordPosition {
                    file_index,
                    record_count,
                };
            }
        }
        Ok(Self {
            batcher,
            include_versions,
            fingerprint,
            position: RecordPosition::default(),
            resume_position,
            file_count: 1,
        })
    }

    pub(super) fn bucket_name(&self) -> &str {
        &self.batcher.scope().bucket_name
    }

    pub(super) fn includes_versions(&self) -> bool {
        self.include_versions
    }

    /// The number of records read from the current file.
    pub(super) fn record_count(&self) -> u64 {
        self.position.record_count
    }

    /// The index of the first file that may have unprocessed records.
    pub(super) fn resume_file_index(&self) -> usize {
        self.resume_position.file_index
    }

    pub(super) fn start_file(&mut self, file_index: usize, file_count: usize) {
        self.position = RecordPosition {
            file_index,
            record_count: 0,
        };
        self.file_count = file_count;
    }

    /// `get_file_fraction` returns the fraction of the current file that has been read. It is
    /// called once per batch.
    pub(super) fn push_record(
        &mut self,
        record: KeyRecord,
        get_file_fraction: impl FnOnce() -> Option<f64>,
    ) -> Result<()> {
        self.position.record_count += 1;
        if self.position <= self.resume_position {
            return Ok(());
        }
        let version_id = record
            .version_id
            .filter(|version_id| self.include_versions && !version_id.is_empty())
            .map(|version_id| String::from_utf8_lossy(version_id).into_owned());
        self.batcher
            .push_key(record.key, version_id, record.size_bytes);
        if !self.batcher.is_full() {
            return Ok(());
        }
        let RecordPosition {
            file_index,
            record_count,
        } = self.position;
        let position = SourcePosition::Records {
            fingerprint: self.fingerprint.clone(),
            file_index,
            record_count,
        };
        let fraction = get_file_fraction()
            .map(|file_fraction| (file_index as f64 + file_fraction) / self.file_count as f64);
        block_on(self.batcher.flush_at(position, fraction))
    }

    /// Sends the last, partial batch.
    pub(super) fn finish(mut self) -> Result<()> {
        block_on(self.batcher.flush())
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::fs::File;
    use std::io::{Seek, Write};

    use tokio::sync::mpsc;
    use tunnel_store::s3::S3Object;
    use tunnel_types::ErrorKind;

    use super::*;
    use crate::delete::batch::KeyBatch;
    use crate::delete::scope::DeleteScope;

    fn collect_batches(
        include_versions: bool,
        fingerprint: &str,
        start: SourcePosition,
        read: impl FnOnce(&mut RecordSink) -> Result<()>,
    ) -> Result<Vec<KeyBatch>> {
        let (sender, mut receiver) = mpsc::channel(100);
        let scope = DeleteScope::parse("s3://b", true)?;
        let batcher = KeyBatcher::new(scope, String::new(), 2, sender);
        let mut sink = RecordSink::new(batcher, include_versions, fingerprint.into(), start)?;
        read(&mut sink)?;
        sink.finish()?;
        Ok(std::iter::from_fn(|| receiver.try_recv().ok()).collect())
    }

    /// Returns the objects that `read` finds in a file with `content`.
    pub(in crate::delete::keys) fn read_objects(
        content: &[u8],
        include_versions: bool,
        read: impl FnOnce(&mut RecordSink, File) -> Result<()>,
    ) -> Result<Vec<S3Object>> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(content).unwrap();
        file.rewind().unwrap();
        let read_file = |sink: &mut RecordSink| read(sink, file);
        let batches = collect_batches(include_versions, "", SourcePosition::Start, read_file)?;
        Ok(batches
            .into_iter()
            .flat_map(|batch| batch.objects)
            .collect())
    }

    fn make_position(fingerprint: &str, file_index: usize, record_count: u64) -> SourcePosition {
        SourcePosition::Records {
            fingerprint: fingerprint.into(),
            file_index,
            record_count,
        }
    }

    fn read_two_files(fingerprint: &str, start: SourcePosition) -> Result<Vec<KeyBatch>> {
        collect_batches(false, fingerprint, start, |sink| {
            for (file_index, keys) in [["a", "b", "c"], ["d", "e", "f"]].into_iter().enumerate() {
                sink.start_file(file_index, 2);
                for key in keys {
                    sink.push_record(KeyRecord::from_key(key.as_bytes()), || Some(0.5))?;
                }
            }
            Ok(())
        })
    }

    fn join_keys(batches: &[KeyBatch]) -> String {
        let objects = batches.iter().flat_map(|batch| &batch.objects);
        objects.map(|object| object.key.as_str()).collect()
    }

    #[test]
    fn resuming_from_a_batch_position_yields_the_remaining_keys() {
        let batches = read_two_files("v1", SourcePosition::Start).unwrap();
        assert_eq!(join_keys(&batches), "abcdef");
        assert_eq!(batches[1].position, Some(make_position("v1", 1, 1)));
        assert_eq!(batches[1].progress_fraction, Some(0.75));
        let remaining_batches = read_two_files("v1", make_position("v1", 1, 1)).unwrap();
        assert_eq!(join_keys(&remaining_batches), "ef");
    }

    #[test]
    fn changed_input_cannot_be_resumed() {
        let error = read_two_files("v2", make_position("v1", 0, 2)).err();
        assert_eq!(error.unwrap().kind(), ErrorKind::Conflict);
    }

    #[test]
    fn pipe_is_read_from_its_start() {
        let batches = read_two_files("", make_position("", 0, 2)).unwrap();
        assert_eq!(join_keys(&batches), "abcdef");
    }
}
