//! Runs the steps of an upload on a file, without a server.

use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;
use std::slice;
use std::sync::{Arc, LazyLock};

use arrow_array::RecordBatch;
use tempfile::NamedTempFile;
use tunnel_codec::mapping::Destination;
use tunnel_codec::{Layout, encode_row_groups, estimate_batch_size, verify_row_group};
use tunnel_formats::Format;
use tunnel_formats::input::{
    FileSource, InferenceScope, InferredSchema, ReadContext, SchemaOverrides, Source,
    infer_table_schema,
};
use tunnel_types::limits::MIB;
use tunnel_types::{Result, Schema, Target};

use crate::harness::ignore_input_error;

/// A small valid file can encode any number of rows, so only the first tasks are run.
const MAX_PARSE_TASKS: usize = 4;
/// Larger batches are not encoded, to keep each iteration fast.
const MAX_ENCODED_BATCH_BYTES: usize = MIB / 16;

/// A fuzzer input as a file to upload. All instances share one temporary file.
pub(crate) struct InputFile {
    source: Box<dyn Source>,
}

/// The result of parsing an [`InputFile`].
pub(crate) struct ParsedFile {
    layout: Arc<Layout>,
    pub(crate) batches: Vec<RecordBatch>,
    pub(crate) bad_record_count: usize,
}

fn build_target() -> Target {
    "fuzzed".parse().unwrap()
}

impl InputFile {
    pub(crate) fn new(content: &[u8], format: Format) -> Self {
        static TEMP_FILE: LazyLock<NamedTempFile> = LazyLock::new(|| NamedTempFile::new().unwrap());
        let file = TEMP_FILE.as_file();
        file.write_all_at(content, 0).unwrap();
        file.set_len(content.len() as u64).unwrap();
        let source = FileSource::from_path(TEMP_FILE.path(), Some(format)).unwrap();
        Self {
            source: Box::new(source),
        }
    }

    /// Infers the schema of a new table from the whole file.
    pub(crate) fn infer_schema(&self, context: &ReadContext) -> Result<InferredSchema> {
        infer_table_schema(
            slice::from_ref(&self.source),
            &build_target(),
            SchemaOverrides::default(),
            context,
            InferenceScope::WholeInput,
        )
    }

    /// Parses the start of the file, and asserts that every batch has the table's Arrow schema.
    pub(crate) fn parse_rows(
        &self,
        schema: &Schema,
        context: &Arc<ReadContext>,
    ) -> Result<ParsedFile> {
        let destination = Destination::new(&build_target(), schema)?;
        let mut results = Vec::new();
        self.source
            .split_into_tasks(&destination, context, &mut |task| {
                let mut next_step = Some(task.parse);
                while let Some(step) = next_step.take_if(|_| results.len() < MAX_PARSE_TASKS) {
                    let mut result = step();
                    next_step = result
                        .as_mut()
                        .ok()
                        .and_then(|output| output.next_step.take());
                    results.push(result);
                }
                if results.len() < MAX_PARSE_TASKS {
                    ControlFlow::Continue(())
                } else {
                    ControlFlow::Break(())
                }
            })?;
        let mut parsed = ParsedFile {
            layout: destination.layout.clone(),
            batches: Vec::new(),
            bad_record_count: 0,
        };
        for result in results {
            let output = result?;
            parsed.batches.extend(output.batches);
            parsed.bad_record_count += output.bad_records.len();
        }
        for batch in &parsed.batches {
            assert_eq!(batch.schema_ref(), parsed.layout.arrow_schema());
        }
        Ok(parsed)
    }
}

impl ParsedFile {
    /// Asserts that the server accepts every row group that the client can encode from these rows.
    pub(crate) fn assert_server_accepts(self) {
        for batch in self.batches {
            if batch.num_rows() == 0 || estimate_batch_size(&batch) >= MAX_ENCODED_BATCH_BYTES {
                continue;
            }
            let row_groups = ignore_input_error(encode_row_groups(&self.layout, vec![batch]));
            for mut row_group in row_groups.unwrap_or_default() {
                verify_row_group(&self.layout, &mut row_group).unwrap();
            }
        }
    }
}
