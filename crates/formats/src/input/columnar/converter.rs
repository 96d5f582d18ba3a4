//! Casts the batches of a columnar source to the table's types, and isolates the bad rows.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::Field;
use tunnel_codec::mapping::{Destination, MappedField, Mapping};
use tunnel_types::cast::{
    CastableRows, Caster, LegacyCalendar, extension_names, format_array_value, infer_column_type,
    measure_castable_rows,
};
use tunnel_types::evolution::{validate_conversion, widen_type};
use tunnel_types::text::{TextFormat, json};
use tunnel_types::{Column, Result, TimestampKind, Type, Value, bail, format_name};

use super::pandas_index::FrameLayout;
use crate::input::context::ReadContext;
use crate::input::inference::widen_to_float_values;
use crate::input::source::Source;
use crate::input::task::{BadRecord, ParseOutput};

/// Converts batches that have one Arrow schema.
pub(super) struct BatchConverter {
    pub(super) source_name: String,
    pub(super) layout: FrameLayout,
    /// Maps the fields of `layout`.
    pub(super) mapping: Mapping,
    calendar: LegacyCalendar,
    /// The size that a row gains from the columns that the source lacks.
    padding_bytes: usize,
    context: Arc<ReadContext>,
}

impl BatchConverter {
    /// Maps the fields of `layout` to the columns of `destination` by name.
    pub(super) fn new(
        source: &dyn Source,
        layout: FrameLayout,
        calendar: LegacyCalendar,
        destination: &Arc<Destination>,
        context: &Arc<ReadContext>,
    ) -> Result<Arc<Self>> {
        let source_name = source.name();
        let schema = &layout.schema;
        if let Some(name) = &layout.lost_index_name {
            context.notices.record_dropped_column(name);
        }
        if let Some(name) = &layout.dropped_index_name {
            context.notices.record_dropped_column(name);
            context.notices.emit_once("unnamed_index", || {
                format!(
                    "{source_name}: {} is an unnamed pandas index of integers, which is taken for \
                     row numbers; to load it, name the index, or add a column named index to the table",
                    format_name(name)
                )
            });
        }
        if let Some(inference) = &context.inference
            && !inference.covers_arrow_schema(schema)
        {
            context.request_wider_type();
            bail!(
                BadData,
                "{source_name}: its columns differ from those of the first input"
            );
        }
        let field_names: Vec<_> = schema
            .fields()
            .iter()
            .map(|field| field.name().clone())
            .collect();
        let strict_schema = context.strict_schema && context.inference.is_none();
        let mapping = Mapping::by_name(
            destination,
            &field_names,
            source.partition_values(),
            strict_schema,
        )
        .map_err(|cause| cause.with_context(source_name))?;
        for (field_index, name) in field_names.iter().enumerate() {
            if mapping.column_indexes[field_index].is_none() {
                context.notices.record_dropped_field(field_index, name);
            }
        }
        for MappedField {
            field_index,
            column,
            ..
        } in mapping.fields()
        {
            emit_field_notices(schema.field(field_index), column, context);
        }
        let count_leaves = |column: &Column| column.data_type.count_leaves();
        let leaf_count: usize = destination.schema.columns.iter().map(count_leaves).sum();
        let mapped_leaf_count: usize = mapping
            .fields()
            .map(|field| count_leaves(field.column))
            .sum();
        let slot_bytes = size_of::<u64>() * leaf_count.saturating_sub(mapped_leaf_count);
        Ok(Arc::new(Self {
            padding_bytes: slot_bytes + destination.get_source_column_bytes(),
            source_name: source_name.to_owned(),
            layout,
            mapping,
            calendar,
            context: context.clone(),
        }))
    }

    /// Returns how many leading rows of `batch` can be converted at once. `first_row` is as for
    /// [`Self::convert_batch`].
    pub(super) fn measure_castable_rows(
        &self,
        batch: &RecordBatch,
        first_row: u64,
    ) -> Result<CastableRows> {
        measure_castable_rows(batch, self.padding_bytes).map_err(|cast_error| {
            let location = format!("{}, row {}", self.source_name, first_row + 1);
            cast_error.error.with_context(location)
        })
    }

    /// Appends the valid and the bad rows of `batch` to `output`. `first_row` is the zero-based
    /// index of the batch's first row in its source.
    pub(super) fn convert_batch(
        &self,
        batch: &RecordBatch,
        first_row: u64,
        output: &mut ParseOutput,
    ) -> Result<()> {
        let batch = self.layout.restore_index(batch, first_row)?;
        // A stack whose top is the earliest range, so that the output is in input order.
        let mut pending_ranges = Vec::new();
        pending_ranges.push(0..batch.num_rows());
        while output.bad_records.len() <= self.context.max_bad_records
            && let Some(rows) = pending_ranges.pop()
        {
            let slice = batch.slice(rows.start, rows.len());
            let mut caster = self.create_caster();
            let cast_error = match self.mapping.cast_batch_with(&slice, &mut caster) {
                Ok(converted_batch) => {
                    self.context
                        .notices
                        .add_truncated_values(caster.truncated_count());
                    output.batches.push(converted_batch);
                    continue;
                }
                Err(cast_error) => cast_error,
            };
            let Some(bad_row) = cast_error.row.map(|row| rows.start + row) else {
                return Err(cast_error.error.with_context(&self.source_name));
            };
            if rows.len() > 1 {
                // Columns are cast one at a time, so an earlier row may be bad too.
                let ranges = [
                    bad_row + 1..rows.end,
                    bad_row..bad_row + 1,
                    rows.start..bad_row,
                ];
                pending_ranges.extend(ranges.into_iter().filter(|range| !range.is_empty()));
            } else {
                let row_number = first_row + bad_row as u64 + 1;
                output.bad_records.push(BadRecord {
                    reason: format!(
                        "{}, row {row_number}, {}{}",
                        self.source_name,
                        cast_error.error,
                        self.advise_on_column_type(&slice, row_number)?
                    ),
                    bytes: format_json_line(&slice, self.calendar),
                    header: Arc::default(),
                });
            }
        }
        Ok(())
    }

    /// Casts the values of one mapped field. Returns `None` if one is bad.
    pub(super) fn convert_field(
        &self,
        field_index: usize,
        input_field: &Field,
        array: &ArrayRef,
    ) -> Option<ArrayRef> {
        let field = self.mapping.get_field(field_index)?;
        let result = self
            .mapping
            .cast_field(field, input_field, array, &mut self.create_caster());
        result.ok()
    }

    fn create_caster(&self) -> Caster<'_> {
        Caster::new(&self.context.text_options.value_format).with_calendar(self.calendar)
    }

    /// Returns advice to append to the reason for a bad `row`, if another type would hold it. Fails
    /// instead if the upload can widen the column itself, for which it must infer the schema again.
    fn advise_on_column_type(&self, row: &RecordBatch, row_number: u64) -> Result<String> {
        let format = &self.context.text_options.value_format;
        let inference = self.context.inference.as_ref();
        for field in self.mapping.fields().filter(|field| !field.is_partition) {
            let column = field.column;
            let input_field = row.schema_ref().field(field.field_index);
            let array = row.column(field.field_index);
            let can_hold_value = |data_type: &Type| {
                let column = Column {
                    data_type: data_type.clone(),
                    ..column.clone()
                };
                let result = Caster::new(format).cast_column(input_field, array, &column, false);
                result.is_ok()
            };
            let Ok(input_type) = infer_column_type(input_field) else {
                continue;
            };
            if can_hold_value(&column.data_type) {
                continue;
            }
            let wider_type = widen_type(&column.data_type, &input_type);
            let wider_type = widen_to_float_values(&wider_type, input_field, array);
            let name = format_name(&column.name);
            let Some(inference) = inference else {
                if !can_hold_value(&wider_type) {
                    continue;
                }
                let wider_type = format_name(&wider_type);
                return Ok(format!(
                    "; `evolve_schema` widens column {name} to {wider_type}"
                ));
            };
            if inference.find_widenable_column(&column.name).is_none() {
                continue;
            }
            if can_hold_value(&wider_type) {
                self.context.request_wider_type();
                bail!(
                    BadData,
                    "{}, row {row_number}, column {name} needs {}, which the sample did not show; set that type with `types`",
                    self.source_name,
                    format_name(&wider_type)
                );
            }
            if can_hold_value(&input_type) && validate_conversion(column, &input_type).is_ok() {
                return Ok(format!(
                    "; no wider type holds it, so correct it, or run ALTER TABLE {} ALTER COLUMN {name} TYPE {}",
                    self.mapping.destination.target.table,
                    format_name(&input_type)
                ));
            }
        }
        Ok(String::new())
    }
}

/// Reports what the user may not expect of loading `field` into `column`.
fn emit_field_notices(field: &Field, column: &Column, context: &ReadContext) {
    if column.data_type == Type::Timestamp(TimestampKind::Instant)
        && infer_column_type(field).ok() == Some(Type::Timestamp(TimestampKind::DateTime))
    {
        context.notices.emit_missing_time_zone(column);
    }
    if context.inference.is_some()
        && column.data_type == Type::STRING
        && field.extension_type_name() == Some(extension_names::OUT_OF_RANGE)
    {
        context.notices.emit_once("out_of_range", || {
            format!(
                "column {} is STRING: it has values outside the range of Delta Lake's type for {}",
                format_name(&column.name),
                field.data_type()
            )
        });
    }
}

/// Formats a batch of one row for the bad records file, since a columnar row has no original bytes.
pub(super) fn format_json_line(row: &RecordBatch, calendar: LegacyCalendar) -> Vec<u8> {
    let format = TextFormat::default();
    let mut line = vec![b'{'];
    for (field, array) in row.schema_ref().fields().iter().zip(row.columns()) {
        if line.len() > 1 {
            line.push(b',');
        }
        json::write_string(&mut line, field.name());
        line.push(b':');
        let data_types = [
            infer_column_type(field).unwrap_or(Type::STRING),
            Type::STRING,
        ];
        let cast_value = data_types.into_iter().find_map(|data_type| {
            let column = Column::new("", data_type);
            let mut caster = Caster::new(&format).with_calendar(calendar);
            let array = caster.cast_column(field, array, &column, false).ok()?;
            Some((array, column.data_type))
        });
        match cast_value {
            Some((array, data_type)) => {
                let value = Value::from_array(&array, 0, &data_type);
                json::write_value(&mut line, &value, &data_type, &format);
            }
            None => {
                json::write_string(&mut line, &format_array_value(array, 0).unwrap_or_default())
            }
        }
    }
    line.extend(b"}\n");
    line
}
