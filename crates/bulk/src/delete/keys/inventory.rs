//! Reads keys from an S3 Inventory report. Noncurrent versions and delete markers are skipped
//! unless the job deletes all versions.

use std::fs::File;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use percent_encoding::percent_decode;
use serde::Deserialize;
use tunnel_types::{Error, ErrorKind, Result, bail, error, quote_text};

use super::decode::{
    convert_csv_error, convert_io_error, get_read_fraction, get_value_bytes, open_text,
    visit_parquet_batches,
};
use super::download::Downloader;
use super::record_sink::{KeyRecord, RecordSink};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct InventoryManifest {
    source_bucket: String,
    /// The ARN of the bucket that holds the report.
    destination_bucket: String,
    file_format: String,
    /// For CSV, the comma-separated column names.
    file_schema: String,
    files: Vec<InventoryFile>,
}

#[derive(Deserialize)]
struct InventoryFile {
    key: String,
}

pub(super) fn read_report(
    sink: &mut RecordSink,
    manifest_file: &File,
    downloader: &Downloader,
) -> Result<()> {
    let manifest = read_manifest(manifest_file, sink.bucket_name())?;
    let report_bucket = manifest.destination_bucket.rsplit(':').next();
    let report_bucket = report_bucket.unwrap_or_default();
    let files = manifest.files.iter().enumerate();
    for (file_index, inventory_file) in files.skip(sink.resume_file_index()) {
        let url = format!("s3://{report_bucket}/{}", inventory_file.key);
        let file = downloader.download_object(&url)?.file;
        sink.start_file(file_index, manifest.files.len());
        let result = match manifest.file_format.to_lowercase().as_str() {
            "csv" => read_csv(sink, &file, &manifest.file_schema),
            "parquet" => read_parquet(sink, file),
            format => bail!(
                Unsupported,
                "the report's format is {}; configure S3 Inventory to write CSV or Parquet",
                quote_text(format)
            ),
        };
        result.map_err(|error| error.with_context(&url))?;
    }
    Ok(())
}

fn read_manifest(file: &File, expected_bucket: &str) -> Result<InventoryManifest> {
    let manifest: InventoryManifest =
        serde_json::from_reader(open_text(file)?).map_err(|cause| {
            if cause.is_io() {
                return convert_io_error(cause.into());
            }
            let context = "the file is not an S3 Inventory manifest";
            Error::from_source(ErrorKind::BadData, context, cause)
        })?;
    if manifest.source_bucket != expected_bucket {
        bail!(
            Invalid,
            "the report lists the bucket {}, not {expected_bucket}; use the report of {expected_bucket}",
            quote_text(&manifest.source_bucket)
        );
    }
    Ok(manifest)
}

fn read_csv(sink: &mut RecordSink, file: &File, schema: &str) -> Result<()> {
    let find_column = |name| schema.split(',').position(|column| column.trim() == name);
    let key_index = find_column("Key");
    let version_index = find_column("VersionId");
    let size_index = find_column("Size");
    let is_latest_index = find_column("IsLatest");
    let is_marker_index = find_column("IsDeleteMarker");
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .from_reader(open_text(file)?);
    let mut fields = csv::ByteRecord::new();
    while reader
        .read_byte_record(&mut fields)
        .map_err(convert_csv_error)?
    {
        let get_field = |index: Option<usize>| fields.get(index?);
        let is_current = get_field(is_latest_index) != Some(b"false")
            && get_field(is_marker_index) != Some(b"true");
        if !is_current && !sink.includes_versions() {
            continue;
        }
        let encoded_key =
            get_field(key_index).ok_or_else(|| error!(BadData, "the report has no Key column"))?;
        let parse_size = |digits| String::from_utf8_lossy(digits).parse().unwrap_or(0);
        let record = KeyRecord {
            key: &decode_csv_key(encoded_key),
            version_id: get_field(version_index),
            size_bytes: get_field(size_index).map(parse_size),
        };
        sink.push_record(record, || get_read_fraction(file))?;
    }
    Ok(())
}

/// Keys in a CSV report are form-encoded: percent-encoded, with `+` for a space.
fn decode_csv_key(encoded_key: &[u8]) -> Vec<u8> {
    let with_spaces: Vec<u8> = encoded_key
        .iter()
        .map(|&byte| if byte == b'+' { b' ' } else { byte })
        .collect();
    percent_decode(&with_spaces).collect()
}

fn read_parquet(sink: &mut RecordSink, file: File) -> Result<()> {
    let optional_columns = ["version_id", "size", "is_latest", "is_delete_marker"];
    visit_parquet_batches(file, "key", &optional_columns, |batch, fraction| {
        let keys = batch
            .column_by_name("key")
            .ok_or_else(|| error!(BadData, "the report has no key column"))?;
        let [version_ids, sizes, latest_flags, marker_flags] =
            optional_columns.map(|name| batch.column_by_name(name));
        let sizes = sizes.and_then(|array| array.as_primitive_opt::<Int64Type>());
        let latest_flags = latest_flags.and_then(|array| array.as_boolean_opt());
        let marker_flags = marker_flags.and_then(|array| array.as_boolean_opt());
        for row in 0..batch.num_rows() {
            let is_current = latest_flags.is_none_or(|flags| flags.value(row))
                && marker_flags.is_none_or(|flags| !flags.value(row));
            if !is_current && !sink.includes_versions() {
                continue;
            }
            let version_id = version_ids.map(|array| get_value_bytes(array, row));
            let record = KeyRecord {
                version_id: version_id.transpose()?,
                key: get_value_bytes(keys, row)?,
                size_bytes: sizes.map(|sizes| sizes.value(row) as u64),
            };
            sink.push_record(record, || Some(fraction))?;
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::delete::keys::record_sink::tests::read_objects;

    #[test]
    fn csv_report_yields_noncurrent_versions_only_on_request() {
        let schema = "Bucket, Key, VersionId, IsLatest, IsDeleteMarker, Size";
        let content = b"b,a+b%2Bc,v2,true,false,7\nb,old,v1,false,false,3\nb,x,v3,true,true,\n";
        let read_report = |include_versions| {
            read_objects(content, include_versions, |sink, file| {
                read_csv(sink, &file, schema)
            })
            .unwrap()
        };
        let current_objects = read_report(false);
        assert_eq!(current_objects.len(), 1);
        assert_eq!(current_objects[0].key, "a b+c");
        assert_eq!(current_objects[0].size_bytes, 7);
        assert_eq!(current_objects[0].version_id, None);
        let versions = read_report(true).into_iter();
        let version_ids: Vec<_> = versions.filter_map(|object| object.version_id).collect();
        assert_eq!(version_ids, ["v2", "v1", "v3"]);
    }

    #[test]
    fn report_of_another_bucket_is_rejected() {
        let content = br#"{"sourceBucket":"other","destinationBucket":"arn:aws:s3:::r",
            "fileFormat":"CSV","fileSchema":"Key","files":[]}"#;
        let result = read_objects(content, false, |sink, file| {
            read_manifest(&file, sink.bucket_name()).map(drop)
        });
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Invalid);
    }
}
