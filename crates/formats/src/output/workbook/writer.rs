//! Compresses rows into the bytes of one workbook. It does no I/O.

use std::io::{self, Write};
use std::sync::Arc;

use arrow_array::RecordBatch;
use bytes::Bytes;
use parking_lot::Mutex;
use rust_xlsxwriter::{Format, Workbook, Worksheet, XlsxError};
use tunnel_codec::estimate_batch_size;
use tunnel_types::{Error, ErrorKind, Result, Type, Value, error, format_name, text};

use super::cell::convert_to_number;
use super::settings::WorkbookSettings;

/// An upper bound on what a writer has yet to return: its buffers, and the parts after the sheet.
pub(in crate::output) const MAX_BUFFERED_BYTES: u64 = 192 << 10;
/// An upper bound on the compressed markup of a cell.
const MAX_CELL_OVERHEAD_BYTES: usize = 16;
const COMPRESSION_LEVEL: u8 = 3;
/// The number of UTF-16 code units in a cell.
const MAX_CELL_CHARS: usize = 32_767;
/// The number of fraction digits in a number format.
const MAX_FORMAT_SCALE: u8 = 30;
const TEXT_FORMAT_CODE: &str = "@";
const MIN_COLUMN_CHARS: usize = 12;
const MAX_COLUMN_CHARS: usize = 50;

/// Returns an upper bound on what `batch` adds to a workbook.
pub(in crate::output) fn estimate_compressed_size(batch: &RecordBatch) -> u64 {
    let cell_count = batch.num_rows() * batch.num_columns();
    (2 * estimate_batch_size(batch) + MAX_CELL_OVERHEAD_BYTES * cell_count) as u64
}

/// Receives the archive, which `rust_xlsxwriter` writes to a destination that it owns.
#[derive(Clone, Default)]
struct SharedBuffer(Arc<Mutex<Vec<u8>>>);

impl SharedBuffer {
    fn take_bytes(&self) -> Bytes {
        std::mem::take(&mut *self.0.lock()).into()
    }
}

impl Write for SharedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(in crate::output) struct WorkbookWriter {
    settings: Arc<WorkbookSettings>,
    workbook: Workbook,
    output: SharedBuffer,
    text_format: Format,
    next_row_index: u32,
}

impl WorkbookWriter {
    pub(in crate::output) fn new(settings: Arc<WorkbookSettings>) -> Result<Self> {
        let output = SharedBuffer::default();
        let mut workbook = Workbook::new();
        workbook
            .set_zip_compression_level(COMPRESSION_LEVEL)
            .save_to_writer_start(output.clone())
            .and_then(|()| start_sheet(workbook.add_worksheet_with_streaming()?, &settings))
            .map_err(classify_error)?;
        Ok(Self {
            next_row_index: settings.has_header.into(),
            settings,
            workbook,
            output,
            text_format: Format::new().set_num_format(TEXT_FORMAT_CODE),
        })
    }

    /// Appends the rows of `batch`, and returns the bytes of the file that are ready.
    pub(in crate::output) fn write_batch(&mut self, batch: &RecordBatch) -> Result<Bytes> {
        let settings = &*self.settings;
        let mut cell_writer = CellWriter {
            sheet: self
                .workbook
                .worksheet_from_index(0)
                .map_err(classify_error)?,
            settings,
            text_format: &self.text_format,
        };
        for batch_row_index in 0..batch.num_rows() {
            let mut is_row_empty = true;
            for (column_index, column) in settings.columns.iter().enumerate() {
                let value = Value::from_array(
                    batch.column(column_index),
                    batch_row_index,
                    &column.data_type,
                );
                is_row_empty &= match &value {
                    Value::Null => settings.null_indicator.is_empty(),
                    Value::Text(text) => text.is_empty(),
                    Value::Binary(bytes) => bytes.is_empty(),
                    _ => false,
                };
                cell_writer
                    .write_value(self.next_row_index, column_index, &value)
                    .map_err(|cause| match cause {
                        XlsxError::MaxStringLengthExceeded => error!(
                            Limit,
                            "row {} of the sheet, column {}: the value is longer than the {MAX_CELL_CHARS} \
                             characters that a cell holds; omit the column with `columns`, or choose \
                             another `format`",
                            self.next_row_index + 1,
                            format_name(&column.name)
                        ),
                        cause => classify_error(cause),
                    })?;
            }
            if is_row_empty {
                settings.record_empty_row();
            }
            self.next_row_index += 1;
        }
        Ok(self.output.take_bytes())
    }

    /// Returns the remaining bytes of the file.
    pub(in crate::output) fn finish(mut self) -> Result<Bytes> {
        self.workbook
            .save_to_writer_finish()
            .map_err(classify_error)?;
        Ok(self.output.take_bytes())
    }
}

struct CellWriter<'a> {
    sheet: &'a mut Worksheet,
    settings: &'a WorkbookSettings,
    text_format: &'a Format,
}

impl CellWriter<'_> {
    /// A cell has the format of its column unless it is given one. A string is never a formula.
    #[inline]
    fn write_value(
        &mut self,
        row_index: u32,
        column_index: usize,
        value: &Value,
    ) -> Result<(), XlsxError> {
        let settings = self.settings;
        let data_type = &settings.columns[column_index].data_type;
        let format = &settings.value_format;
        let sheet_column = column_index as u16;
        let text = match value {
            Value::Null => settings.null_indicator.clone(),
            Value::Bool(boolean) => {
                return self
                    .sheet
                    .write_boolean(row_index, sheet_column, *boolean)
                    .map(drop);
            }
            Value::Int(_) | Value::Float(_) | Value::Decimal(..) => {
                let result = match convert_to_number(value, data_type, format) {
                    Some(number) => self.sheet.write_number(row_index, sheet_column, number),
                    None => {
                        settings.record_inexact_value(column_index);
                        let text = self.format_value(value, data_type);
                        self.sheet.write_string_with_format(
                            row_index,
                            sheet_column,
                            text,
                            self.text_format,
                        )
                    }
                };
                return result.map(drop);
            }
            Value::Text(text) => text.to_string(),
            Value::Binary(_) | Value::List(_) | Value::Map(_) => {
                self.format_value(value, data_type)
            }
        };
        if text.is_empty() && *value != Value::Null && settings.null_indicator.is_empty() {
            settings.record_empty_string();
        }
        self.sheet
            .write_string(row_index, sheet_column, text)
            .map(drop)
    }

    fn format_value(&self, value: &Value, data_type: &Type) -> String {
        let mut bytes = Vec::new();
        text::write_value(&mut bytes, value, data_type, &self.settings.value_format);
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// Sets the name and the layout, which must precede any cell, and writes the header.
fn start_sheet(sheet: &mut Worksheet, settings: &WorkbookSettings) -> Result<(), XlsxError> {
    sheet.set_name(&settings.sheet_name)?;
    for (column_index, column) in (0..).zip(&settings.columns) {
        let code = choose_format_code(&column.data_type);
        // A number or a date that is wider than its column is shown as ####.
        let value_chars = match column.data_type {
            Type::BigInt | Type::Decimal { .. } => 15 + code.len(),
            _ => code.len(),
        };
        let width =
            (value_chars.max(column.name.len()) + 2).clamp(MIN_COLUMN_CHARS, MAX_COLUMN_CHARS);
        sheet.set_column_width(column_index, width as f64)?;
        sheet.set_column_format(column_index, &Format::new().set_num_format(code))?;
    }
    if settings.has_header {
        sheet.set_freeze_panes(1, 0)?;
        let header_format = Format::new().set_bold().set_num_format(TEXT_FORMAT_CODE);
        for (column_index, column) in (0..).zip(&settings.columns) {
            sheet.write_string_with_format(0, column_index, &column.name, &header_format)?;
        }
    }
    Ok(())
}

fn choose_format_code(data_type: &Type) -> String {
    match *data_type {
        // `General` shows 12 or more digits in scientific notation.
        Type::BigInt | Type::Decimal { scale: 0, .. } => "0".into(),
        Type::Decimal { scale, .. } => {
            format!("0.{}", "0".repeat(scale.min(MAX_FORMAT_SCALE).into()))
        }
        Type::Boolean | Type::TinyInt | Type::SmallInt | Type::Int | Type::Float | Type::Double => {
            "General".into()
        }
        Type::Date => "yyyy-mm-dd".into(),
        Type::Timestamp(_) => "yyyy-mm-dd hh:mm:ss".into(),
        // In this format, text stays text even after it is edited.
        Type::Text(_) | Type::Binary | Type::Array(_) | Type::Map(..) | Type::Struct(_) => {
            TEXT_FORMAT_CODE.into()
        }
    }
}

fn classify_error(cause: XlsxError) -> Error {
    match cause {
        // The destination is memory, so only the size limit of the archive can fail a write.
        XlsxError::IoError(_) | XlsxError::ZipError(_) => error!(
            Limit,
            "the sheet exceeds the 4 GiB that a workbook holds ({cause}); split it with `max_file_size=200MB`"
        )
        .with_source(cause),
        cause => Error::from_source(ErrorKind::Internal, "cannot encode the workbook", cause),
    }
}
