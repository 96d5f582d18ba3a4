//! The resume log: one JSON line for each written segment, from which a later run continues.
//!
//! Neither records nor files are synced, so each record is verified against its file.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tunnel_types::{Error, PartitionValues, Result};

use super::file::OutputFile;
use super::segment::{SegmentBody, SegmentMetadata};
use super::sink::Sink;

const PARQUET_MAGIC: &str = "PAR1";

/// A segment that was written. The serialized names are a stored format.
#[derive(Serialize, Deserialize)]
pub(super) struct ResumeRecord {
    #[serde(rename = "file")]
    pub(super) file_index: usize,
    #[serde(rename = "partition")]
    pub(super) partition_values: PartitionValues,
    #[serde(rename = "rows")]
    pub(super) row_count: usize,
    #[serde(rename = "end")]
    pub(super) end_offset: u64,
    #[serde(rename = "size")]
    pub(super) size_bytes: u64,
    pub(super) crc: u32,
    #[serde(rename = "note")]
    pub(super) metadata: SegmentMetadata,
}

impl ResumeRecord {
    /// Adds the segment to `file` if the sink holds it intact at the end of `file`. Blocks.
    pub(super) fn restore_segment(self, file: &mut OutputFile, sink: &dyn Sink) -> Option<()> {
        let mut prefix = sink.read_partial_file(&file.name, file.size_bytes..self.end_offset)?;
        let body_start = prefix.len().checked_sub(self.size_bytes as usize)?;
        let body_bytes = prefix.split_off(body_start);
        let body = SegmentBody::from_metadata(self.metadata, self.row_count, body_bytes)?;
        // Parquet's magic number is written with the first row group, and not as a header.
        let has_valid_prefix = prefix == file.pending_header() || prefix == PARQUET_MAGIC;
        if !has_valid_prefix || body.compute_crc() != self.crc {
            return None;
        }
        file.add_segment(body, self.row_count).ok().map(drop)
    }
}

pub(super) struct ResumeLog(File);

impl ResumeLog {
    /// Opens the log, and truncates it at the first record that `restore` rejects. Blocks.
    pub(super) fn open(path: &Path, mut restore: impl FnMut(ResumeRecord) -> bool) -> Result<Self> {
        let to_error = |cause| Error::io(path.display(), cause);
        let file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(path)
            .map_err(to_error)?;
        let mut valid_bytes = 0;
        for line in BufReader::new(&file).lines().map_while(Result::ok) {
            if !serde_json::from_str(&line).is_ok_and(&mut restore) {
                break;
            }
            valid_bytes += line.len() as u64 + 1;
        }
        // The truncation is synced, so that a crash cannot restore the records of another version.
        if file.metadata().map_err(to_error)?.len() != valid_bytes {
            file.set_len(valid_bytes)
                .and_then(|()| file.sync_all())
                .map_err(to_error)?;
        }
        Ok(Self(file))
    }

    /// Appends a record. A failure is ignored, since a lost record only makes a later run repeat work.
    pub(super) fn append_record(&mut self, record: &ResumeRecord) {
        if let Ok(mut line) = serde_json::to_vec(record) {
            line.push(b'\n');
            let _ = self.0.write_all(&line);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_records_round_trip_unchanged() {
        for metadata in [
            r#""Text""#,
            r#"{"Group":[[1,20,[8,3]]]}"#,
            r#"{"Message":136}"#,
        ] {
            let line = format!(
                r#"{{"file":2,"partition":["a",null],"rows":3,"end":24,"size":20,"crc":7,"note":{metadata}}}"#
            );
            let record: ResumeRecord = serde_json::from_str(&line).unwrap();
            assert_eq!(record.end_offset, 24);
            assert_eq!(serde_json::to_string(&record).unwrap(), line);
        }
    }
}
