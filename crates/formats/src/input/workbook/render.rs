//! Renders the rows of a chunk as JSON Lines, in which each row is on the line of its own number.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tunnel_types::limits::MIB;
use tunnel_types::text::{TextFormat, parse_value};
use tunnel_types::{Result, TimestampKind, Type, bail, format_name, quote_text};

use super::cell::{Cell, CellOrigin, CellValue, Row, RowCursor, format_reference};
use super::cell_text::{CellFormatter, CellText, TextUsage};
use super::chunk::Chunk;
use super::number_format::NumberFormat;
use super::sheet::SheetProperties;
use super::xlsx::MAX_EXPANSION_RATIO;
use crate::input::context::ReadContext;
use crate::input::notices::Notices;
use crate::input::task::BadRecord;

/// Rendering pauses at this much text, since cells may repeat long shared strings.
const MAX_STEP_BYTES: usize = 4 * MIB;
/// It also pauses at this many values, counting the NULLs of the table's other columns.
const MAX_STEP_VALUES: usize = 1 << 20;
/// The text of a sheet's cells may have this size whatever the size of the file.
const EXEMPT_TEXT_BYTES: u64 = 256 * MIB as u64;

/// What becomes of the cells in one field.
pub(super) enum FieldTarget {
    Column {
        name: String,
        /// The name as a JSON string, and a colon.
        key: Vec<u8>,
        usage: TextUsage,
    },
    Dropped,
    /// The field has no name, so a value is unexpected.
    Unnamed,
}

impl FieldTarget {
    pub(super) fn for_column(name: &str, usage: TextUsage) -> Self {
        Self::Column {
            name: name.into(),
            key: encode_key(name),
            usage,
        }
    }
}

/// The output of one step of rendering.
#[derive(Default)]
pub(super) struct RenderedRows {
    pub(super) json_lines: Vec<u8>,
    /// The number of the row on the first line.
    pub(super) first_row_number: u32,
    /// A row that cannot be loaded. It follows the others, and ends the step.
    pub(super) bad_record: Option<BadRecord>,
    /// Where the next step starts, unless the chunk is finished.
    pub(super) next_cursor: Option<RowCursor>,
}

/// The state that the chunks of one sheet share.
pub(super) struct RowRenderer {
    sheet: Arc<SheetProperties>,
    /// The target of each field.
    targets: Vec<FieldTarget>,
    max_step_rows: usize,
    null_indicators: Vec<String>,
    /// Whether a date pattern would give another meaning to the text of a date cell.
    has_conflicting_pattern: bool,
    strict_schema: bool,
    notices: Arc<Notices>,
    /// The length of all text cells that were rendered.
    text_bytes: AtomicU64,
}

impl RowRenderer {
    /// `values_per_row` is the number of values that parsing allocates for each row.
    pub(super) fn new(
        sheet: Arc<SheetProperties>,
        targets: Vec<FieldTarget>,
        values_per_row: usize,
        context: &ReadContext,
    ) -> Self {
        Self {
            sheet,
            targets,
            max_step_rows: MAX_STEP_VALUES / values_per_row.max(1),
            null_indicators: context.text_options.null_indicators.clone(),
            has_conflicting_pattern: misreads_iso_dates(&context.text_options.value_format),
            strict_schema: context.strict_schema,
            notices: context.notices.clone(),
            text_bytes: AtomicU64::new(0),
        }
    }

    /// Renders rows from `cursor` on, up to a size limit or a bad record.
    pub(super) fn render_step(&self, chunk: &Chunk, cursor: RowCursor) -> Result<RenderedRows> {
        let mut rendered = RenderedRows::default();
        let mut formatter = CellFormatter::new(self.sheet.date_system);
        let mut output = Vec::with_capacity(chunk.estimate_size_bytes());
        let mut next_row_number = None;
        let mut row_count = 0;
        let mut text_bytes = 0;
        let next_cursor = chunk.visit_rows(cursor, |row| {
            match next_row_number.replace(row.number + 1) {
                Some(line_number) => output.extend((line_number..row.number).map(|_| b'\n')),
                None => rendered.first_row_number = row.number,
            }
            row_count += 1;
            text_bytes += row.count_text_bytes() as u64;
            let row_start = output.len();
            if let Some(reason) = self.render_row(row, &mut formatter, &mut output) {
                rendered.bad_record = Some(BadRecord {
                    reason: format!("{}, line {}{reason}", self.sheet.name, row.number),
                    bytes: output.split_off(row_start),
                    header: Arc::default(),
                });
                return ControlFlow::Break(());
            }
            if output.len() < MAX_STEP_BYTES && row_count < self.max_step_rows {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        });
        rendered.next_cursor = next_cursor.map_err(|cause| cause.with_context(&self.sheet.name))?;
        rendered.json_lines = output;
        self.add_text_bytes(text_bytes)?;
        Ok(rendered)
    }

    fn add_text_bytes(&self, byte_count: u64) -> Result<()> {
        let max_bytes = EXEMPT_TEXT_BYTES.max(MAX_EXPANSION_RATIO * self.sheet.file_bytes);
        if self.text_bytes.fetch_add(byte_count, Ordering::Relaxed) + byte_count > max_bytes {
            bail!(
                Limit,
                "{}: its cells expand to more than {max_bytes} bytes of text, past the limit of \
                 {MAX_EXPANSION_RATIO} times the size of the file; save the sheet as CSV",
                self.sheet.name
            );
        }
        Ok(())
    }

    /// Appends one line. If the row is bad, returns the end of its message, from after the row number.
    fn render_row(
        &self,
        row: &Row,
        formatter: &mut CellFormatter,
        output: &mut Vec<u8>,
    ) -> Option<String> {
        let mut rejection = self
            .find_row_rejection(row)
            .map(|reason| format!(": {reason}"));
        output.push(b'{');
        for cell in &row.cells {
            let field_index = cell
                .column_index
                .checked_sub(self.sheet.layout.first_column_index);
            let get_reference = || format_reference(cell.column_index, row.number);
            let target = field_index.and_then(|index| self.targets.get(index));
            let text = match target.unwrap_or(&FieldTarget::Unnamed) {
                FieldTarget::Dropped => continue,
                _ if self.is_null(cell) => continue,
                FieldTarget::Column { name, key, usage } => {
                    match self.format_cell(cell, *usage, formatter) {
                        Ok(None) => continue,
                        Ok(Some(text)) => {
                            output.extend_from_slice(key);
                            write_json_value(output, text);
                            output.push(b',');
                            continue;
                        }
                        Err(reason) => {
                            rejection.get_or_insert_with(|| {
                                format!(
                                    ", column {}: cell {} {reason}",
                                    format_name(name),
                                    get_reference()
                                )
                            });
                            output.extend_from_slice(key);
                            formatter.format_label(cell)
                        }
                    }
                }
                FieldTarget::Unnamed if self.strict_schema => {
                    rejection.get_or_insert_with(|| {
                        format!(
                            ": cell {} has a value, but no name in the header; name it, or set `strict_schema=false`",
                            get_reference()
                        )
                    });
                    output.extend(encode_key(&get_reference()));
                    formatter.format_label(cell)
                }
                FieldTarget::Unnamed => {
                    self.notices
                        .record_dropped_field(field_index.unwrap_or(cell.column_index), "");
                    continue;
                }
            };
            write_json_value(output, CellText::String(&text));
            output.push(b',');
        }
        output.pop_if(|byte| *byte == b',');
        output.extend_from_slice(b"}\n");
        rejection
    }

    fn find_row_rejection(&self, row: &Row) -> Option<&'static str> {
        if row.has_column_total() {
            return Some(
                "it has a formula that totals its column; remove the row, or set `discard_bad_records`",
            );
        }
        let layout = &self.sheet.layout;
        let names = layout.fields.names.as_ref()?;
        let is_own_name = |cell: &Cell| {
            let field_index = cell.column_index.wrapping_sub(layout.first_column_index);
            names
                .get(field_index)
                .is_some_and(|name| cell.as_text() == Some(name))
        };
        (row.cells.len() > 1 && row.cells.len() == names.len() && row.cells.iter().all(is_own_name)).then_some(
            "it repeats the header, as in a sheet that holds several tables; split the sheet, or \
             remove the row",
        )
    }

    #[inline]
    fn is_null(&self, cell: &Cell) -> bool {
        self.null_indicators
            .iter()
            .any(|indicator| match &cell.value {
                CellValue::Text(text) | CellValue::Error(text) => text == indicator,
                CellValue::Number(digits, _) => {
                    digits.strip_suffix(".0").unwrap_or(digits) == indicator
                }
                CellValue::Boolean(_) | CellValue::MissingResult => false,
            })
    }

    /// Returns the text of `cell`, `None` for NULL, or a reason that is worded to follow the cell.
    #[inline]
    fn format_cell<'a>(
        &self,
        cell: &'a Cell,
        usage: TextUsage,
        formatter: &'a mut CellFormatter,
    ) -> Result<Option<CellText<'a>>, String> {
        const MISSING_RESULT_REASON: &str = "has a formula that was never calculated; open the \
             workbook in Excel or LibreOffice, recalculate it and save it";
        let is_placeholder = |digits: &str| {
            self.sheet.has_placeholder_results
                && cell.origin != CellOrigin::Constant
                && digits == "0"
        };
        Ok(Some(match &cell.value {
            CellValue::Text(text) if usage != TextUsage::TextColumn && text.trim().is_empty() => {
                return Ok(None);
            }
            CellValue::Text(text) => CellText::String(text),
            CellValue::Number(digits, _) if is_placeholder(digits) => {
                return Err(MISSING_RESULT_REASON.into());
            }
            CellValue::Number(_, NumberFormat::Date | NumberFormat::DateTime)
                if self.has_conflicting_pattern && usage == TextUsage::OtherColumn =>
            {
                return Err(
                    "is a date, which `date_format_pattern` would change; omit the pattern, which \
                     only text cells need"
                        .into(),
                );
            }
            CellValue::Number(digits, format) => formatter
                .format_number(digits, *format, usage)
                .map_err(|reason| {
                    let digits = quote_text(digits);
                    format!("({digits}) {reason}; correct it, or set `null_indicator={digits}`")
                })?,
            CellValue::Boolean(true) => CellText::Literal("true"),
            CellValue::Boolean(false) => CellText::Literal("false"),
            CellValue::Error(code) => {
                let code = quote_text(code);
                return Err(format!(
                    "has the error {code}; correct it, or set `null_indicator={code}` to load NULL"
                ));
            }
            CellValue::MissingResult => return Err(MISSING_RESULT_REASON.into()),
        }))
    }
}

/// Returns whether `format` reads the text of a date cell as another time, as `yyyy-dd-MM` does.
fn misreads_iso_dates(format: &TextFormat) -> bool {
    let data_type = Type::Timestamp(TimestampKind::DateTime);
    let samples = [
        "2001-02-03",
        "2001-02-03 12:05:06",
        "2001-02-03 12:05:06.007",
    ];
    samples.iter().any(|text| {
        let actual = parse_value(text, &data_type, format);
        actual.is_ok() && actual != parse_value(text, &data_type, &TextFormat::default())
    })
}

fn encode_key(name: &str) -> Vec<u8> {
    let mut key = Vec::new();
    write_json_value(&mut key, CellText::String(name));
    key.push(b':');
    key
}

#[inline]
fn write_json_value(output: &mut Vec<u8>, text: CellText) {
    match text {
        CellText::Literal(literal) => output.extend_from_slice(literal.as_bytes()),
        // Writing a string to a `Vec` cannot fail.
        CellText::String(string) => drop(serde_json::to_writer(output, string)),
    }
}
