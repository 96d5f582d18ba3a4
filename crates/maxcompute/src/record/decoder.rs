//! Decodes a body of records that arrives in arbitrary slices.

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use tunnel_types::cast::validate_map_keys;
use tunnel_types::limits::{MAX_RECORD_BYTES, MIB};
use tunnel_types::{Column, Error, Result, bail, error, to_arrow_schema};

use super::column_decoder::ColumnDecoder;
use super::reader::{ReadError, ReadResult, RecordReader, build_record_too_large_error};
use super::tags::{FOOTER_COUNT, FOOTER_CRC, RECORD_END, build_column_tag, get_field_number};
use crate::checksum::Checksum;
use crate::conversion::{add_column_context, add_record_context, locate_failure};

/// The estimated size at which a batch is complete.
const TARGET_BATCH_BYTES: usize = MIB;
/// The estimated size of a decoded value, in addition to its bytes on the wire.
const VALUE_OVERHEAD_BYTES: usize = 8;

struct FieldDecoder {
    tag: u64,
    column: Column,
    values: ColumnDecoder,
}

/// What follows the previous record.
enum Entry {
    Record { crc: u32 },
    Footer { record_count: i64, crc: u32 },
}

pub(crate) struct RecordDecoder {
    fields: Vec<FieldDecoder>,
    schema: SchemaRef,
    leaf_count: usize,
    input: Vec<u8>,
    /// The offset in `input` of the first entry that is not decoded.
    position: usize,
    /// The size that the remaining input must reach before an incomplete record is decoded again.
    /// It doubles, so that the time for a large record is linear in its size.
    retry_bytes: usize,
    record_checksum: Checksum,
    stream_checksum: Checksum,
    /// The number of records in the batches that were returned.
    first_row: u64,
    batch_row_count: usize,
    batch_bytes: usize,
    has_footer: bool,
}

impl RecordDecoder {
    pub(crate) fn new(columns: &[Column]) -> Self {
        let build_field = |(index, column): (usize, &Column)| FieldDecoder {
            tag: build_column_tag(index, &column.data_type),
            column: column.clone(),
            values: ColumnDecoder::new(&column.data_type),
        };
        let leaf_counts = columns.iter().map(|column| column.data_type.count_leaves());
        Self {
            fields: columns.iter().enumerate().map(build_field).collect(),
            schema: to_arrow_schema(columns),
            leaf_count: leaf_counts.sum(),
            input: Vec::new(),
            position: 0,
            retry_bytes: 0,
            record_checksum: Checksum::new(),
            stream_checksum: Checksum::new(),
            first_row: 0,
            batch_row_count: 0,
            batch_bytes: 0,
            has_footer: false,
        }
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.discard_decoded_input();
        self.input.extend_from_slice(bytes);
    }

    fn discard_decoded_input(&mut self) {
        if self.position > 0 {
            self.input.drain(..self.position);
            // Releases the memory of a large record.
            self.input.shrink_to(MIB);
            self.position = 0;
        }
    }

    pub(crate) fn buffered_bytes(&self) -> usize {
        self.input.len() + self.batch_bytes
    }

    /// Returns the next batch. `None` means that more input is needed or, if `is_input_ended`, that
    /// the body is complete and verified.
    pub(crate) fn read_batch(&mut self, is_input_ended: bool) -> Result<Option<RecordBatch>> {
        if is_input_ended || self.input.len() - self.position >= self.retry_bytes {
            self.read_entries()?;
        }
        if self.batch_bytes >= TARGET_BATCH_BYTES {
            return self.take_batch();
        }
        if self.has_footer && self.position < self.input.len() {
            bail!(BadData, "the body continues after its footer");
        }
        if !is_input_ended {
            return Ok(None);
        }
        if !self.has_footer {
            bail!(
                Checksum,
                "the body ends after {} records with no footer, so it may be incomplete; close the writer, and send it again",
                self.count_records()
            );
        }
        self.take_batch()
    }

    fn count_records(&self) -> u64 {
        self.first_row + self.batch_row_count as u64
    }

    /// Decodes entries until the batch is complete, or the footer or the input ends.
    fn read_entries(&mut self) -> Result<()> {
        self.retry_bytes = 0;
        while !self.has_footer && self.batch_bytes < TARGET_BATCH_BYTES {
            let input = &self.input[self.position..];
            let mut reader = RecordReader {
                // The limit makes a record that is too large look truncated.
                input: &input[..input.len().min(MAX_RECORD_BYTES)],
                checksum: &mut self.record_checksum,
                item_count: 0,
            };
            let available_bytes = reader.input.len();
            let entry = read_entry(&mut self.fields, &mut reader);
            let entry_bytes = available_bytes - reader.input.len();
            let item_count = reader.item_count;
            let computed_crc = self.record_checksum.finish();
            match entry {
                Ok(Entry::Record { crc }) if crc == computed_crc => {
                    self.stream_checksum.update(&crc.to_le_bytes());
                    self.batch_row_count += 1;
                    let value_count = self.leaf_count + item_count;
                    self.batch_bytes += entry_bytes + VALUE_OVERHEAD_BYTES * value_count;
                }
                Ok(Entry::Record { crc }) => {
                    return Err(self.locate_error(build_crc_error(crc, computed_crc)));
                }
                Ok(Entry::Footer { record_count, crc }) => self.verify_footer(record_count, crc)?,
                Err(ReadError::Invalid(error)) => return Err(self.locate_error(*error)),
                Err(ReadError::Truncated) if available_bytes == MAX_RECORD_BYTES => {
                    return Err(self.locate_error(build_record_too_large_error()));
                }
                Err(ReadError::Truncated) => {
                    for field in &mut self.fields {
                        field.values.truncate(self.batch_row_count);
                    }
                    self.retry_bytes = (2 * available_bytes).min(MAX_RECORD_BYTES);
                    break;
                }
            }
            self.position += entry_bytes;
        }
        Ok(())
    }

    fn locate_error(&self, error: Error) -> Error {
        add_record_context(error, self.count_records())
    }

    fn verify_footer(&mut self, record_count: i64, crc: u32) -> Result<()> {
        if u64::try_from(record_count) != Ok(self.count_records()) {
            bail!(
                Checksum,
                "the footer states {record_count} records, but the body has {}; send it again",
                self.count_records()
            );
        }
        let computed_crc = self.stream_checksum.finish();
        if crc != computed_crc {
            return Err(build_crc_error(crc, computed_crc).with_context("the footer"));
        }
        self.has_footer = true;
        Ok(())
    }

    /// Removes and returns the records that are decoded, if there are any.
    pub(crate) fn take_batch(&mut self) -> Result<Option<RecordBatch>> {
        if self.batch_row_count == 0 {
            return Ok(None);
        }
        let mut arrays = Vec::new();
        for field in &mut self.fields {
            let array = field.values.take_array()?;
            validate_map_keys(&array, &field.column)
                .map_err(|failure| locate_failure(failure, self.first_row))?;
            arrays.push(array);
        }
        self.discard_decoded_input();
        self.first_row = self.count_records();
        self.batch_row_count = 0;
        self.batch_bytes = 0;
        Ok(Some(RecordBatch::try_new(self.schema.clone(), arrays)?))
    }
}

#[inline(always)]
fn read_entry(fields: &mut [FieldDecoder], reader: &mut RecordReader) -> ReadResult<Entry> {
    let mut tag = reader.read_varint()?;
    if tag == FOOTER_COUNT {
        return read_footer(reader);
    }
    let mut null_violation_index = None;
    for (index, field) in fields.iter_mut().enumerate() {
        if tag == field.tag {
            reader.checksum.update(&get_field_number(tag).to_le_bytes());
            if let Err(failure) = field.values.read_value(reader) {
                return Err(failure.map_invalid(|error| add_column_context(error, &field.column)));
            }
            tag = reader.read_varint()?;
        } else {
            field.values.push_null();
            if !field.column.nullable {
                null_violation_index.get_or_insert(index);
            }
        }
    }
    if tag != RECORD_END {
        return Err(build_unexpected_tag_error(fields, tag).into());
    }
    if let Some(index) = null_violation_index {
        let error = error!(BadData, "the value is NULL, but the column is NOT NULL");
        return Err(add_column_context(error, &fields[index].column).into());
    }
    let crc = reader.read_crc()?;
    Ok(Entry::Record { crc })
}

fn read_footer(reader: &mut RecordReader) -> ReadResult<Entry> {
    let record_count = reader.read_zigzag()?;
    if reader.read_varint()? != FOOTER_CRC {
        return Err(error!(BadData, "the footer has no CRC after its record count").into());
    }
    let crc = reader.read_crc()?;
    Ok(Entry::Footer { record_count, crc })
}

#[cold]
fn build_crc_error(stated_crc: u32, computed_crc: u32) -> Error {
    error!(
        Checksum,
        "the CRC is {stated_crc:08x}, but that of the data is {computed_crc:08x}; send the data again"
    )
}

#[cold]
fn build_unexpected_tag_error(fields: &[FieldDecoder], tag: u64) -> Error {
    let field_number = get_field_number(tag);
    let has_number = |field: &&FieldDecoder| get_field_number(field.tag) == field_number;
    let Some(field) = fields.iter().find(has_number) else {
        return error!(
            BadData,
            "a field has the number {field_number}, but the session has {} columns; write records of the session's schema",
            fields.len()
        );
    };
    let error = error!(
        BadData,
        "the field is out of order or is not {}; write records of the session's schema",
        field.column.data_type
    );
    add_column_context(error, &field.column)
}
