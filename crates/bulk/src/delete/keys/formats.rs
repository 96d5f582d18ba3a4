//! Parsers for key files: delimited records, and one column of CSV or Parquet.

use std::fs::File;
use std::io::{BufRead, Read};

use tunnel_types::{Result, bail};

use super::decode::{
    convert_csv_error, convert_io_error, find_column_index, get_read_fraction, get_value_bytes,
    open_text, visit_parquet_batches,
};
use super::record_sink::{KeyRecord, RecordSink};
use crate::MAX_KEY_BYTES;
use crate::delete::failed_keys::FAILED_FILE_HEADER;

/// A shorter record that exceeds the key limit is a failed key. One of this length indicates a
/// wrong format, and ends the job.
const MAX_RECORD_BYTES: usize = 64 * MAX_KEY_BYTES;

/// Reads keys that are terminated by `delimiter`, which is LF or NUL.
pub(super) fn read_delimited(sink: &mut RecordSink, file: &File, delimiter: u8) -> Result<()> {
    let mut reader = open_text(file)?;
    let mut record = Vec::new();
    loop {
        record.clear();
        let mut bounded_reader = reader.by_ref().take(MAX_RECORD_BYTES as u64);
        bounded_reader
            .read_until(delimiter, &mut record)
            .map_err(convert_io_error)?;
        if record.is_empty() {
            return Ok(());
        }
        if record.len() == MAX_RECORD_BYTES || (delimiter != 0 && record.contains(&0)) {
            bail!(
                BadData,
                "record {} is not a key: it contains a NUL byte or is at least {MAX_RECORD_BYTES} bytes long; \
                 save the keys as UTF-8, and check `keys_format`",
                sink.record_count() + 1
            );
        }
        let key = strip_terminator(&record, delimiter);
        sink.push_record(KeyRecord::from_key(key), || get_read_fraction(file))?;
    }
}

fn strip_terminator(record: &[u8], delimiter: u8) -> &[u8] {
    match record {
        [key @ .., b'\r', b'\n'] if delimiter == b'\n' => key,
        [key @ .., last] if *last == delimiter => key,
        _ => record,
    }
}

pub(super) fn read_csv(sink: &mut RecordSink, file: &File, column: &str) -> Result<()> {
    let mut reader = csv::Reader::from_reader(open_text(file)?);
    let header: Vec<_> = reader
        .headers()
        .map_err(convert_csv_error)?
        .iter()
        .collect();
    let key_index = find_column_index(&header, column)?;
    // The failed file of another job also names the versions that were not deleted.
    let version_index = (header == FAILED_FILE_HEADER).then_some(1);
    let mut fields = csv::ByteRecord::new();
    while reader
        .read_byte_record(&mut fields)
        .map_err(convert_csv_error)?
    {
        let record = KeyRecord {
            key: &fields[key_index],
            version_id: version_index.map(|index| &fields[index]),
            size_bytes: None,
        };
        sink.push_record(record, || get_read_fraction(file))?;
    }
    Ok(())
}

pub(super) fn read_parquet(sink: &mut RecordSink, file: File, column: &str) -> Result<()> {
    visit_parquet_batches(file, column, &[], |batch, fraction| {
        for row in 0..batch.num_rows() {
            let key = get_value_bytes(batch.column(0), row)?;
            sink.push_record(KeyRecord::from_key(key), || Some(fraction))?;
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::Arc;

    use arrow_array::{ArrayRef, Int32Array, LargeStringArray, RecordBatch};
    use flate2::write::GzEncoder;
    use parquet::arrow::ArrowWriter;
    use tunnel_store::s3::S3Object;
    use tunnel_types::ErrorKind;

    use super::*;
    use crate::delete::keys::record_sink::tests::read_objects;

    fn extract_keys(objects: Vec<S3Object>) -> Vec<String> {
        objects.into_iter().map(|object| object.key).collect()
    }

    fn parse_delimited(content: &[u8], delimiter: u8) -> Result<Vec<String>> {
        read_objects(content, false, |sink, file| {
            read_delimited(sink, &file, delimiter)
        })
        .map(extract_keys)
    }

    fn parse_csv(content: &str, column: &str, include_versions: bool) -> Result<Vec<S3Object>> {
        read_objects(content.as_bytes(), include_versions, |sink, file| {
            read_csv(sink, &file, column)
        })
    }

    #[test]
    fn lines_lose_only_their_terminator() {
        let keys = parse_delimited("\u{feff}a\r\n b \n\nc\r\r\nd\r".as_bytes(), b'\n');
        assert_eq!(keys.unwrap(), ["a", " b ", "c\r", "d\r"]);
    }

    #[test]
    fn nul_delimited_keys_may_contain_line_breaks() {
        let keys = parse_delimited(b"a\r\n\0b\r\0c\r\n", 0);
        assert_eq!(keys.unwrap(), ["a\r\n", "b\r", "c\r\n"]);
    }

    #[test]
    fn gzip_is_detected_by_content() {
        let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(b"a\nb\n").unwrap();
        let content = encoder.finish().unwrap();
        assert_eq!(parse_delimited(&content, b'\n').unwrap(), ["a", "b"]);
        let error = parse_delimited(&content[..content.len() - 4], b'\n').unwrap_err();
        assert_eq!(error.kind(), ErrorKind::BadData);
    }

    #[test]
    fn wrong_format_is_rejected() {
        for content in [b"a\nb\0\n".to_vec(), [b"a\n", &[b'x'; 70_000][..]].concat()] {
            let error = parse_delimited(&content, b'\n').unwrap_err();
            assert_eq!(error.kind(), ErrorKind::BadData);
            assert!(error.message().starts_with("record 2 "));
        }
    }

    #[test]
    fn io_failure_is_not_bad_data() {
        let directory = tempfile::tempdir().unwrap();
        let error = open_text(&File::open(directory.path()).unwrap()).err();
        assert_eq!(error.unwrap().kind(), ErrorKind::Storage);
    }

    #[test]
    fn csv_column_is_found_by_name() {
        let content = "id, Key\n1,\"a,b\"\n2,\n";
        let objects = parse_csv(content, "key", false).unwrap();
        assert_eq!(extract_keys(objects), ["a,b"]);
        let error = parse_csv(content, "path", false).unwrap_err();
        assert!(error.message().contains(r#""path", only "id", " Key""#));
    }

    #[test]
    fn versions_are_read_only_from_a_failed_file_and_on_request() {
        let read_version = |header: &str, include_versions| {
            let objects = parse_csv(&format!("{header}\na,v1,x\n"), "key", include_versions);
            objects.unwrap().remove(0).version_id
        };
        assert_eq!(read_version("key,version,error", true).unwrap(), "v1");
        assert_eq!(read_version("key,version,error", false), None);
        assert_eq!(read_version("key,version,note", true), None);
    }

    #[test]
    fn parquet_key_column_must_be_text() {
        let ids: ArrayRef = Arc::new(Int32Array::from(vec![1, 2]));
        let keys: ArrayRef = Arc::new(LargeStringArray::from(vec![None, Some("a")]));
        let batch = RecordBatch::try_from_iter([("id", ids), ("key", keys)]).unwrap();
        let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
        writer.write(&batch).unwrap();
        let content = writer.into_inner().unwrap();
        let parse_column = |column| {
            read_objects(&content, false, |sink, file| {
                read_parquet(sink, file, column)
            })
        };
        assert_eq!(extract_keys(parse_column("key").unwrap()), ["a"]);
        assert_eq!(parse_column("id").unwrap_err().kind(), ErrorKind::BadData);
    }
}
