//! A source that reads the latest snapshot of a Delta table, through the same scan as a download.

use std::sync::Arc;

use futures::{StreamExt, stream};
use tokio::runtime::Handle;
use tunnel_codec::Layout;
use tunnel_codec::mapping::Destination;
use tunnel_formats::input::{
    ContentHash, DeltaTableLocation, EmitTask, InferenceScope, ParseTask, ReadContext,
    ResolvedInput, SchemaInference, Source, TypedBatchConverter,
};
use tunnel_store::s3::{Bucket, S3Config, S3Store, split_url};
use tunnel_store::{DiskStore, Store};
use tunnel_table::{RowGroupSlice, ScanPlan, SliceOutput, plan_external_scan};
use tunnel_types::{Result, Schema, escape_control_characters, format_name};
use xxhash_rust::xxh3::xxh3_64;

/// The number of files whose footers are read ahead of the tasks.
const READ_AHEAD_FILE_COUNT: usize = 8;
/// The ratio of a task's share of a block to its stored size, as for Parquet files.
const BLOCK_BYTES_PER_STORED_BYTE: u64 = 2;

/// Returns a source for each of `inputs`, in order.
pub(super) async fn open_sources(inputs: Vec<ResolvedInput>) -> Result<Vec<Box<dyn Source>>> {
    let mut sources = Vec::new();
    for input in inputs {
        sources.push(match input {
            ResolvedInput::Source(source) => source,
            ResolvedInput::DeltaTable(location) => Box::new(DeltaSource::open(location).await?),
        });
    }
    Ok(sources)
}

/// One version of a Delta table. Commits to the table after [`Self::open`] do not affect it.
struct DeltaSource {
    url: String,
    name: String,
    /// `N@ID`.
    version: String,
    plan: ScanPlan,
    /// All columns of the table.
    layout: Arc<Layout>,
    partition_columns: Vec<String>,
    runtime: Handle,
}

impl DeltaSource {
    async fn open(location: DeltaTableLocation) -> Result<Self> {
        let store = open_table_store(location).await?;
        let scan = plan_external_scan(store).await?;
        Ok(Self {
            name: format_name(escape_control_characters(&scan.url)),
            url: scan.url,
            version: scan.version.to_string(),
            layout: scan.plan.project(&[])?,
            partition_columns: select_partition_columns(scan.plan.schema()),
            plan: scan.plan,
            runtime: Handle::current(),
        })
    }

    /// The task fetches its own chunks, so that those of other shards and of resumed blocks are
    /// never read.
    fn build_task(
        &self,
        slice: RowGroupSlice,
        first_row: u64,
        converter: TypedBatchConverter,
    ) -> ParseTask {
        let layout = self.layout.clone();
        let runtime = self.runtime.clone();
        let stored_bytes = slice.estimated_size_bytes();
        ParseTask {
            block_bytes: BLOCK_BYTES_PER_STORED_BYTE * stored_bytes,
            content_hash: ContentHash::Columnar(xxh3_64(self.version.as_bytes())),
            memory_bytes: slice.estimate_memory_bytes(layout.clone(), SliceOutput::Batches),
            progress_bytes: stored_bytes,
            parse: Box::new(move || {
                let fetched_slice = runtime.block_on(slice.fetch_chunks(layout))?;
                converter.convert_batches(fetched_slice.into_batches()?, first_row)
            }),
        }
    }
}

impl Source for DeltaSource {
    fn name(&self) -> &str {
        &self.name
    }

    fn size_bytes(&self) -> Option<u64> {
        Some(self.plan.size_bytes())
    }

    fn encode_identity(&self) -> String {
        self.url.clone()
    }

    fn encode_version(&self) -> String {
        self.version.clone()
    }

    fn partition_columns(&self) -> &[String] {
        &self.partition_columns
    }

    fn split_into_tasks(
        &self,
        destination: &Arc<Destination>,
        context: &Arc<ReadContext>,
        emit_task: EmitTask,
    ) -> Result<()> {
        let schema = self.layout.arrow_schema();
        let converter = TypedBatchConverter::new(self, schema, destination, context)?;
        let mut planned_files = stream::iter(0..self.plan.files().len())
            .map(|file_index| self.plan.plan_file(file_index))
            .buffered(READ_AHEAD_FILE_COUNT);
        let mut first_row = 0;
        while let Some(slices) = self.runtime.block_on(planned_files.next()) {
            for slice in slices? {
                let row_count = slice.row_count() as u64;
                if emit_task(self.build_task(slice, first_row, converter.clone())).is_break() {
                    return Ok(());
                }
                first_row += row_count;
            }
        }
        Ok(())
    }

    fn infer_schema(
        &self,
        _context: &ReadContext,
        _scope: InferenceScope,
        inference: &mut SchemaInference,
    ) -> Result<bool> {
        inference.add_arrow_schema(&self.name, self.layout.arrow_schema())?;
        Ok(true)
    }
}

/// Returns a store whose root is the table's directory.
async fn open_table_store(location: DeltaTableLocation) -> Result<Arc<dyn Store>> {
    Ok(match location {
        DeltaTableLocation::Directory(path) => Arc::new(DiskStore::new(path)?),
        DeltaTableLocation::S3Url(url) => {
            let (bucket_name, prefix) = split_url(&url)?;
            let bucket = Bucket::connect(bucket_name, &S3Config::default()).await;
            Arc::new(S3Store::new(bucket, prefix))
        }
    })
}

/// Returns the partition columns of `schema` whose types can partition a table that Tunnel creates.
fn select_partition_columns(schema: &Schema) -> Vec<String> {
    let has_partition_type = |name: &&String| {
        let column = schema.find_column(name);
        column.is_ok_and(|column| column.data_type.can_partition_table())
    };
    let names = schema.partition_columns.iter().filter(has_partition_type);
    let mut names: Vec<_> = names.cloned().collect();
    // Data files need at least one column.
    names.truncate(schema.columns.len().saturating_sub(1));
    names
}
