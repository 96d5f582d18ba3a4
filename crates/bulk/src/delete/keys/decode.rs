//! Access to the text and the Parquet columns of key files and inventory reports.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};

use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch};
use flate2::bufread::MultiGzDecoder;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use tunnel_types::{Error, ErrorKind, Result, bail, classify_io_error, error, quote_text};

const READ_BUFFER_BYTES: usize = 64 << 10;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const MAX_COLUMNS_IN_MESSAGE: usize = 20;
const READ_CONTEXT: &str = "cannot read the file";

pub(super) fn convert_io_error(cause: io::Error) -> Error {
    Error::from_source(classify_io_error(&cause), READ_CONTEXT, cause)
}

pub(super) fn convert_csv_error(cause: csv::Error) -> Error {
    let kind = match cause.kind() {
        csv::ErrorKind::Io(io_error) => classify_io_error(io_error),
        _ => ErrorKind::BadData,
    };
    Error::from_source(kind, READ_CONTEXT, cause)
}

/// Returns the fraction of a regular file that has been read.
pub(super) fn get_read_fraction(mut file: &File) -> Option<f64> {
    let offset = file.stream_position().ok()?;
    let size_bytes = file.metadata().ok()?.len();
    Some(offset as f64 / size_bytes.max(1) as f64)
}

/// Returns the file's text, decompressed if it is gzip, and without a byte order mark.
pub(super) fn open_text(file: &File) -> Result<Box<dyn BufRead + '_>> {
    let mut raw_reader = BufReader::with_capacity(READ_BUFFER_BYTES, file);
    let first_bytes = raw_reader.fill_buf().map_err(convert_io_error)?;
    let mut reader: Box<dyn BufRead> = if first_bytes.starts_with(&GZIP_MAGIC) {
        Box::new(BufReader::new(MultiGzDecoder::new(raw_reader)))
    } else {
        Box::new(raw_reader)
    };
    let first_bytes = reader.fill_buf().map_err(convert_io_error)?;
    if first_bytes.starts_with(BYTE_ORDER_MARK) {
        reader.consume(BYTE_ORDER_MARK.len());
    }
    Ok(reader)
}

/// Finds a column by its exact name, or else ignoring case and surrounding whitespace.
pub(super) fn find_column_index(column_names: &[&str], requested_name: &str) -> Result<usize> {
    let exact_match = column_names.iter().position(|name| *name == requested_name);
    let index = exact_match.or_else(|| {
        column_names
            .iter()
            .position(|name| name.trim().eq_ignore_ascii_case(requested_name))
    });
    index.ok_or_else(|| {
        let listed_names = column_names.iter().take(MAX_COLUMNS_IN_MESSAGE);
        let quoted_names: Vec<_> = listed_names.map(|name| quote_text(name)).collect();
        error!(
            Invalid,
            "the file has no column {}, only {}; name one with `key`, or pass `keys_format=lines`",
            quote_text(requested_name),
            quoted_names.join(", ")
        )
    })
}

/// Reads `key_column` and those of `optional_columns` that exist. `visit_batch` also receives the
/// fraction of the file's rows up to the end of the batch.
pub(super) fn visit_parquet_batches(
    file: File,
    key_column: &str,
    optional_columns: &[&str],
    mut visit_batch: impl FnMut(&RecordBatch, f64) -> Result<()>,
) -> Result<()> {
    // Without the Arrow metadata, every string or binary column has 32-bit offsets.
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let builder = ParquetRecordBatchReaderBuilder::try_new_with_options(file, options)?;
    let fields = builder.schema().fields();
    let column_names: Vec<_> = fields.iter().map(|field| field.name().as_str()).collect();
    let mut column_indexes = vec![find_column_index(&column_names, key_column)?];
    for name in optional_columns {
        column_indexes.extend(find_column_index(&column_names, name).ok());
    }
    let projection = ProjectionMask::roots(builder.parquet_schema(), column_indexes);
    let total_row_count = builder.metadata().file_metadata().num_rows().max(1);
    let mut row_count = 0;
    for batch in builder.with_projection(projection).build()? {
        let batch = batch?;
        row_count += batch.num_rows();
        visit_batch(&batch, row_count as f64 / total_row_count as f64)?;
    }
    Ok(())
}

/// Returns a string or binary value. NULL is returned as an empty value.
pub(super) fn get_value_bytes(array: &dyn Array, row: usize) -> Result<&[u8]> {
    if array.is_null(row) {
        Ok(&[])
    } else if let Some(strings) = array.as_string_opt::<i32>() {
        Ok(strings.value(row).as_bytes())
    } else if let Some(binaries) = array.as_binary_opt::<i32>() {
        Ok(binaries.value(row))
    } else {
        bail!(
            BadData,
            "the key column is {}, not text; name another column with `key`",
            array.data_type()
        )
    }
}
