//! The [`Source`] that reads a database snapshot.

use std::sync::Arc;
use std::time::Duration;

use arrow_schema::{Field, Schema};
use futures::StreamExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tunnel_codec::mapping::{Destination, Mapping};
use tunnel_formats::input::{
    ContentHash, EmitTask, InferenceScope, ParseOutput, ParseTask, ReadContext, SchemaInference,
    Source, TypedBatchConverter,
};
use tunnel_types::limits::{MAX_RECORD_BYTES, MIB};
use tunnel_types::{Error, ErrorKind, Result, Type, bail, error};

use super::chunk::{RowChunk, TARGET_CHUNK_BYTES};
use super::conversion::ChunkConverter;
use super::engine::{EngineSnapshot, ReadRequest};

/// The memory that a task needs for each byte of its chunk: the chunk, its arrays, and their casts.
const MEMORY_BYTES_PER_CHUNK_BYTE: usize = 3;
/// How often a read that receives no rows checks whether the upload was cancelled.
const CANCELLATION_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct DatabaseSource {
    name: String,
    column_names: Vec<String>,
    not_null_columns: Vec<String>,
    condition: Option<String>,
    is_selective: bool,
    /// `None` once the read has started.
    engine: Mutex<Option<Box<dyn EngineSnapshot>>>,
    /// The columns' types for a new table, once they are inferred.
    inferred_schema: Mutex<Option<Schema>>,
    runtime: Handle,
}

impl DatabaseSource {
    /// `condition` and `is_selective` are as in [`ReadRequest`].
    pub(super) fn new(
        engine: Box<dyn EngineSnapshot>,
        condition: Option<String>,
        is_selective: bool,
        runtime: Handle,
    ) -> Self {
        let relation = engine.get_relation();
        let columns = relation.columns.iter();
        let not_null_columns = columns.clone().filter(|column| !column.is_nullable);
        Self {
            name: relation.display_name.clone(),
            column_names: columns.map(|column| column.name.clone()).collect(),
            not_null_columns: not_null_columns.map(|column| column.name.clone()).collect(),
            condition,
            is_selective,
            engine: Mutex::new(Some(engine)),
            inferred_schema: Mutex::default(),
            runtime,
        }
    }

    fn build_schema<'a>(&self, types: impl IntoIterator<Item = &'a Type>) -> Schema {
        let columns = self.column_names.iter().zip(types);
        let fields = columns.map(|(name, data_type)| Field::new(name, data_type.to_arrow(), true));
        Schema::new(fields.collect::<Vec<_>>())
    }

    fn find_target_types(&self, destination: &Arc<Destination>) -> Result<Vec<Option<Type>>> {
        let mapping = Mapping::by_name(destination, &self.column_names, &[], false)?;
        let mut target_types = vec![None; self.column_names.len()];
        for field in mapping.fields() {
            target_types[field.field_index] = Some(field.column.data_type.clone());
        }
        Ok(target_types)
    }

    /// The server has accepted the query by now, so a failure such as a timeout is no usage error.
    fn convert_read_error(&self, cause: Error) -> Error {
        let error = cause.with_context(&self.name);
        match error.kind() {
            ErrorKind::Invalid => error.with_kind(ErrorKind::Storage),
            _ => error,
        }
    }

    fn build_second_read_error(&self) -> Error {
        error!(
            Invalid,
            "{} cannot be read twice; upload it without `scan`", self.name
        )
    }
}

impl Source for DatabaseSource {
    fn name(&self) -> &str {
        &self.name
    }

    fn not_null_columns(&self) -> &[String] {
        &self.not_null_columns
    }

    fn split_into_tasks(
        &self,
        destination: &Arc<Destination>,
        context: &Arc<ReadContext>,
        emit_task: EmitTask,
    ) -> Result<()> {
        let engine = self.engine.lock().take();
        let engine = engine.ok_or_else(|| self.build_second_read_error())?;
        let schema = self.inferred_schema.lock().take().unwrap_or_else(|| {
            let columns = engine.get_relation().columns.iter();
            self.build_schema(columns.map(|column| &column.data_type))
        });
        let batch_converter = TypedBatchConverter::new(self, &schema, destination, context)?;
        let target_types = self.find_target_types(destination)?;
        let converter = Arc::new(ChunkConverter {
            source_name: self.name.clone(),
            batch_converter,
            is_column_loaded: target_types.iter().map(Option::is_some).collect(),
            max_bad_records: context.max_bad_records,
        });
        let request = ReadRequest {
            condition: self.condition.clone(),
            is_selective: self.is_selective,
            target_types,
        };
        let convert_error = |cause| self.convert_read_error(cause);
        let result = self.runtime.block_on(engine.start_read(request));
        let mut chunks = result.map_err(convert_error)?;
        let mut first_row = 0;
        loop {
            let next_chunk =
                async { tokio::time::timeout(CANCELLATION_CHECK_INTERVAL, chunks.next()).await };
            let task = match self.runtime.block_on(next_chunk) {
                Ok(Some(result)) => {
                    let chunk = result.map_err(convert_error)?;
                    let row_count = chunk.row_count as u64;
                    let task = build_task(chunk, first_row, converter.clone());
                    first_row += row_count;
                    task.map_err(convert_error)?
                }
                Ok(None) => return Ok(()),
                Err(_elapsed) => build_empty_task(),
            };
            if emit_task(task).is_break() {
                return Ok(());
            }
        }
    }

    fn infer_schema(
        &self,
        _context: &ReadContext,
        _scope: InferenceScope,
        inference: &mut SchemaInference,
    ) -> Result<bool> {
        let mut inferred_schema = self.inferred_schema.lock();
        let schema = match &mut *inferred_schema {
            Some(schema) => schema,
            None => {
                let mut engine = self.engine.lock();
                let engine = engine
                    .as_mut()
                    .ok_or_else(|| self.build_second_read_error())?;
                let types = engine.infer_types(self.condition.as_deref());
                let result = self.runtime.block_on(types);
                let types = result.map_err(|cause| self.convert_read_error(cause))?;
                inferred_schema.insert(self.build_schema(&types))
            }
        };
        inference.add_arrow_schema(&self.name, schema)?;
        Ok(true)
    }
}

fn build_task(
    chunk: RowChunk,
    first_row: u64,
    converter: Arc<ChunkConverter>,
) -> Result<ParseTask> {
    if chunk.size_bytes > TARGET_CHUNK_BYTES + MAX_RECORD_BYTES {
        bail!(
            Limit,
            "row {} is larger than {} MiB; leave it out, or its largest column, with `query`",
            first_row + chunk.row_count as u64,
            MAX_RECORD_BYTES / MIB
        );
    }
    Ok(ParseTask {
        block_bytes: chunk.size_bytes as u64,
        content_hash: ContentHash::Columnar(0),
        memory_bytes: MEMORY_BYTES_PER_CHUNK_BYTE * chunk.size_bytes,
        progress_bytes: chunk.size_bytes as u64,
        parse: Box::new(move || converter.convert_chunk(chunk, first_row)),
    })
}

/// Returns a task with no rows. Only by emitting a task does a source learn of a cancellation.
fn build_empty_task() -> ParseTask {
    ParseTask {
        block_bytes: 0,
        content_hash: ContentHash::Columnar(0),
        memory_bytes: 0,
        progress_bytes: 0,
        parse: Box::new(|| Ok(ParseOutput::default())),
    }
}
