//! Download sessions: any ranges of one table version's rows, fetched concurrently and yielded in order.

use std::collections::VecDeque;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tunnel_codec::{BatchEncoding, EncodedBatch, Layout, decode_batch, expand_dictionaries};
use tunnel_proto::{decode_target, v1};
use tunnel_runtime::{cpu, spawn_stream};
use tunnel_types::{Column, Result, Schema, SessionId, Target, VersionRef, bail};

use super::download_query::DownloadQuery;
use super::inline_rows::InlineRows;
use super::range_reader::RangeReader;
use crate::transport::{Stub, Transport};

const MAX_CONCURRENT_RANGES: usize = 3;
/// A read is split into requests for at least about this many stored bytes.
const TARGET_RANGE_BYTES: u64 = 16 << 20;

/// What a reader does with the Parquet chunks that it receives.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ChunkUse {
    Decoded,
    /// They are written to a file as they are.
    Stored,
}

/// A handle to a download session, which pins one version of a table and one order of its rows.
///
/// Another process joins with [`Client::attach_download`](crate::Client::attach_download). See
/// [`UploadSession`](crate::UploadSession) for an example.
#[derive(Clone)]
pub struct DownloadSession {
    transport: Arc<Transport>,
    id: SessionId,
    target: Target,
    schema: Schema,
    status: Arc<v1::Download>,
    encoding: BatchEncoding,
    /// Every row, if the server sent them with the session.
    inline_rows: Option<Arc<InlineRows>>,
}

impl DownloadSession {
    pub(crate) async fn create(
        transport: &Arc<Transport>,
        target: &Target,
        query: &DownloadQuery,
    ) -> Result<Self> {
        let request = query.to_request(target);
        let send = async |mut stub: Stub, request| stub.create_download(request).await;
        let status = transport.call_with_retry(request, send).await?;
        let session = Self::from_status(transport, status)?;
        let is_as_of_ignored = session.status.as_of != query.as_of_millis;
        let ignored_parameter = session
            .find_unmatched_parameter(query)
            .or(is_as_of_ignored.then_some("as_of"));
        if let Some(parameter) = ignored_parameter {
            // A session that cannot be closed expires.
            let _ = session.close().await;
            bail!(
                Unsupported,
                "the server ignored `{parameter}`, so it would return the wrong rows; upgrade the server"
            );
        }
        Ok(session)
    }

    pub(crate) async fn attach(transport: &Arc<Transport>, id: SessionId) -> Result<Self> {
        let request = v1::SessionRequest { session: id.into() };
        let send = async |mut stub: Stub, request| stub.get_download(request).await;
        Self::from_status(transport, transport.call_with_retry(request, send).await?)
    }

    pub(crate) fn from_status(
        transport: &Arc<Transport>,
        mut status: v1::Download,
    ) -> Result<Self> {
        let schema = status.schema.clone().unwrap_or_default().try_into()?;
        let inline_messages = std::mem::take(&mut status.inline_rows);
        Ok(Self {
            inline_rows: InlineRows::decode(inline_messages, &schema, status.rows).map(Arc::new),
            transport: transport.clone(),
            target: decode_target(status.target.clone())?,
            schema,
            id: status.session.parse()?,
            status: status.into(),
            encoding: BatchEncoding::default(),
        })
    }

    /// Returns the id with which other processes attach to the session.
    pub fn id(&self) -> SessionId {
        self.id
    }

    /// Returns the table and partitions that the session reads.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// Returns the table's schema at the pinned version.
    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    /// Returns the default columns of a read: the schema's, without the partition columns that the target fixes.
    pub fn columns(&self) -> Vec<Column> {
        self.target.get_batch_columns(&self.schema)
    }

    /// Returns the pinned version.
    pub fn version(&self) -> u64 {
        self.status.version
    }

    /// Returns the id in the table's Delta metadata, or an empty string if the server is too old to
    /// send it.
    pub fn table_id(&self) -> &str {
        &self.status.table_id
    }

    /// Returns the table's path or URL.
    pub(crate) fn location(&self) -> &str {
        &self.status.location
    }

    /// Returns the text of the predicate that selects the rows, if there is one.
    pub fn predicate(&self) -> Option<&str> {
        Some(self.status.predicate.as_str()).filter(|text| !text.is_empty())
    }

    /// Returns the version after which the rows were added or removed, if the session is incremental.
    pub fn since_version(&self) -> Option<u64> {
        let reference = self.status.since_version.parse::<VersionRef>();
        reference.ok().map(|reference| reference.version)
    }

    /// Returns whether the session also has removed rows, and the columns that describe each change.
    pub fn has_changes(&self) -> bool {
        self.status.changes
    }

    /// Returns the name of a row selection parameter of `query` with which the session was not created.
    pub(crate) fn find_unmatched_parameter(&self, query: &DownloadQuery) -> Option<&'static str> {
        query.find_unmatched_parameter(&self.status)
    }

    /// Returns the number of rows.
    pub fn rows(&self) -> u64 {
        self.status.rows
    }

    /// Returns the total size of the stored data files.
    pub fn size_bytes(&self) -> u64 {
        self.status.bytes
    }

    /// Returns a handle to the same session that receives rows in another wire encoding.
    pub fn with_encoding(self, encoding: BatchEncoding) -> Self {
        Self { encoding, ..self }
    }

    /// Ends the session for every process, so that vacuum may delete the version's files.
    ///
    /// # Errors
    ///
    /// Only those [common to all calls](crate#errors).
    pub async fn close(&self) -> Result<()> {
        if self.inline_rows.is_some() {
            return Ok(());
        }
        Self::close_by_id(&self.transport, self.id).await
    }

    pub(crate) async fn close_by_id(transport: &Transport, id: SessionId) -> Result<()> {
        let request = v1::SessionRequest { session: id.into() };
        let send = async |mut stub: Stub, request| stub.close_download(request).await;
        transport.call_with_retry(request, send).await.map(drop)
    }

    /// Clamps a range of zero-based row indexes to the session's rows.
    ///
    /// # Errors
    ///
    /// `Invalid` if the range starts past the end.
    pub fn resolve_range(&self, rows: impl RangeBounds<u64>) -> Result<Range<u64>> {
        let start = match rows.start_bound() {
            Bound::Included(&row) => row,
            Bound::Excluded(&row) => row.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match rows.end_bound() {
            Bound::Included(&row) => row.saturating_add(1),
            Bound::Excluded(&row) => row,
            Bound::Unbounded => u64::MAX,
        };
        if start > self.rows() {
            bail!(
                Invalid,
                "row {start} is past the end of the {} rows of {}; row indexes are zero-based",
                self.rows(),
                self.target
            );
        }
        Ok(start..end.clamp(start, self.rows()))
    }

    /// Streams a range of rows in order. Empty `columns` means the [default columns](Self::columns).
    ///
    /// After a transient error, the stream continues at the first missing row.
    ///
    /// # Errors
    ///
    /// Fails at once if a column does not exist or the range starts past the end. The stream yields
    /// `NotFound` if the session has ended, and `Damaged` if stored data is corrupt.
    pub fn read(
        &self,
        rows: impl RangeBounds<u64>,
        columns: &[String],
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let layout = self.build_layout(columns)?;
        let schema = layout.arrow_schema().clone();
        self.read_decoded(rows, layout, schema)
    }

    /// Like [`read`](Self::read), for the columns that `schema` names. Each field has its column's
    /// Arrow type or, for text or binary values, the view type, which saves copying repeated values.
    ///
    /// # Errors
    ///
    /// Those of [`read`](Self::read). The stream yields `BadData` if a field has any other type.
    pub fn read_with_schema(
        &self,
        rows: impl RangeBounds<u64>,
        schema: SchemaRef,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let fields = schema.fields().iter();
        let column_names: Vec<_> = fields.map(|field| field.name().clone()).collect();
        self.read_decoded(rows, self.build_layout(&column_names)?, schema)
    }

    fn read_decoded(
        &self,
        rows: impl RangeBounds<u64>,
        layout: Arc<Layout>,
        schema: SchemaRef,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let encoded_batches =
            self.read_encoded(self.resolve_range(rows)?, &layout, ChunkUse::Decoded);
        let start_decoding = move |encoded_batch: EncodedBatch| {
            let layout = layout.clone();
            let schema = schema.clone();
            cpu::spawn(move || {
                let batch = decode_batch(&layout, &encoded_batch)?;
                // Only the first slice is expanded here. The rest expand as they are read, which bounds memory.
                let mut slices = expand_dictionaries(batch, schema);
                Ok(stream::iter(slices.next().into_iter().chain(slices)))
            })
        };
        let concurrency = cpu::get_thread_count().min(4) + 2;
        Ok(encoded_batches
            .map_ok(start_decoding)
            .try_buffered(concurrency)
            .try_flatten()
            .boxed())
    }

    pub(crate) fn build_layout(&self, column_names: &[String]) -> Result<Arc<Layout>> {
        let columns = self.target.select_columns(&self.schema, column_names)?;
        let columns = columns.iter().map(Column::without_length_limits).collect();
        Layout::new(columns, &self.schema.partition_columns)
    }

    /// Streams the batches of a range in order, without decoding them.
    pub(crate) fn read_encoded(
        &self,
        rows: Range<u64>,
        layout: &Arc<Layout>,
        chunk_use: ChunkUse,
    ) -> BoxStream<'static, Result<EncodedBatch>> {
        if let Some(inline_rows) = &self.inline_rows {
            return inline_rows.read_range(rows, layout);
        }
        let skips_compression = chunk_use == ChunkUse::Decoded && self.transport.is_local();
        let session = self.clone();
        let column_names: Vec<_> = layout
            .columns()
            .iter()
            .map(|column| column.name.clone())
            .collect();
        let start_reader = move |range| {
            let (output, batches) = mpsc::channel(1);
            let reader = RangeReader {
                session_id: session.id,
                repeated_status: session.id.is_unleased().then(|| session.status.clone()),
                column_names: column_names.clone(),
                encoding: session.encoding,
                skips_compression,
                remaining_rows: range,
                output,
            };
            spawn_stream(batches, reader.read_with_retry(session.transport.clone()))
        };
        let mut unstarted_readers = self
            .status
            .split_range(rows, TARGET_RANGE_BYTES)
            .into_iter()
            .map(start_reader);
        let mut running_readers = VecDeque::new();
        let readers = std::iter::from_fn(move || {
            let free_count = MAX_CONCURRENT_RANGES - running_readers.len();
            running_readers.extend(unstarted_readers.by_ref().take(free_count));
            running_readers.pop_front()
        });
        stream::iter(readers).flatten().boxed()
    }
}
