//! Flushes: streams of one append, whose client has no offset and repeats a request id instead.
//!
//! A flush's `txn` is named after that id, so the log commits it once, whichever replicas receive it.
//! Its session only pins the columns that the client encodes, and stores nothing.

use arrow_array::RecordBatch;
use futures::Stream;
use tunnel_codec::stream::StreamEncoder;
use tunnel_codec::{BatchEncoding, Layout, encode_batches};
use tunnel_table::{FLUSH_TXN_PREFIX, Snapshot, Table};
use tunnel_types::{Result, Schema, SessionId, Target, bail};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::admission::plan_write;
use super::identity::load_earlier_table;
use super::progress::Acknowledgement;
use super::receiver::{AppendEnd, OffsetKey, StreamInput};
use super::service::{StreamService, build_upload_request};
use crate::auth::Caller;
use crate::service::upload::{SessionRecord, plan_session};

/// Returns a positive 31-bit hash that identifies `schema`.
pub(crate) fn compute_schema_version(schema: &Schema) -> u32 {
    let hash = xxh3_64(serde_json::json!(schema).to_string().as_bytes());
    ((hash >> 33) as u32).max(1)
}

/// Identifies a table and its columns to any replica. It is not a credential.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct FlushSessionId {
    table_hash: u32,
    /// See [`compute_schema_version`].
    pub(crate) schema_version: u32,
    /// A version that has those columns.
    table_version: u64,
}

impl FlushSessionId {
    /// Returns the id of a session that has the columns of `snapshot`.
    pub(crate) fn new(snapshot: &Snapshot) -> Self {
        Self {
            table_hash: xxh3_64(snapshot.table_id().as_bytes()) as u32,
            schema_version: compute_schema_version(snapshot.schema()),
            table_version: snapshot.version(),
        }
    }
}

impl From<SessionId> for FlushSessionId {
    fn from(SessionId(bits): SessionId) -> Self {
        Self {
            table_hash: (bits >> 96) as u32,
            schema_version: (bits >> 64) as u32,
            table_version: bits as u64,
        }
    }
}

impl From<FlushSessionId> for SessionId {
    fn from(id: FlushSessionId) -> Self {
        let hashes = u128::from(id.table_hash) << 32 | u128::from(id.schema_version);
        Self(hashes << 64 | u128::from(id.table_version))
    }
}

impl StreamInput {
    /// Returns the messages of `batch`, which has `layout`. It belongs on the CPU pool.
    pub(crate) fn encode_batch(layout: &Layout, batch: RecordBatch) -> Result<Vec<Self>> {
        let batches = encode_batches(layout, vec![batch], BatchEncoding::Plain)?.into_iter();
        let messages = batches.flat_map(|batch| StreamEncoder::default().encode(batch));
        let inputs = messages.map(|message| Self {
            batch: Some(message),
            ..Self::default()
        });
        Ok(inputs.collect())
    }

    /// Returns the last message of a flush, which commits its rows.
    pub(crate) fn build_flush_end() -> Self {
        Self {
            end: Some(AppendEnd {
                offset: None,
                position: None,
            }),
            is_flushed: true,
            ..Self::default()
        }
    }
}

impl StreamService {
    /// Returns the parameters of a flush of session `id` to `target`, whose table is `table`.
    ///
    /// # Errors
    ///
    /// `Denied` unless the caller may upload the rows, `NotFound` if `id` is of another table, and
    /// `Conflict` if the table's columns have changed incompatibly.
    pub(crate) async fn plan_flush(
        &self,
        caller: &Caller,
        table: &Table,
        target: Target,
        id: FlushSessionId,
    ) -> Result<SessionRecord> {
        let name = target.table.clone();
        let request = build_upload_request(target, None);
        request.check_permission(caller)?;
        let current_id = FlushSessionId::new(&table.snapshot);
        let is_same_table = id.table_hash == current_id.table_hash;
        let mut earlier_table = None;
        if is_same_table && id.schema_version != current_id.schema_version {
            earlier_table = Some(load_earlier_table(table, &name, id.table_version).await?);
        }
        let session_table = earlier_table.as_ref().unwrap_or(table);
        if !is_same_table
            || compute_schema_version(session_table.snapshot.schema()) != id.schema_version
        {
            bail!(
                NotFound,
                "{name} has no stream session {}; the table may have been dropped and created again. Create a new session",
                SessionId::from(id)
            );
        }
        let mut record = plan_session(&self.catalog, caller, request, Some(session_table)).await?;
        record.replace_constraints(&table.snapshot)?;
        plan_write(&record, &table.snapshot)?;
        Ok(record)
    }

    /// Commits the one append of `inputs`, unless the caller has recently committed a flush with
    /// `request_id` to the same target. `record` is what [`Self::plan_flush`] returned for `table`.
    ///
    /// Returns a version that has the rows. After a retryable error, the rows may have been committed.
    pub(crate) async fn commit_flush(
        &self,
        caller: Caller,
        table: Table,
        record: SessionRecord,
        request_id: Option<&str>,
        inputs: impl Stream<Item = Result<StreamInput>> + Unpin,
    ) -> Result<u64> {
        let _slot = self.limiter.acquire_slot()?;
        let session = self.appender.build_session(record);
        let flush_id = request_id.map_or(session.id, |request_id| {
            let key = serde_json::json!([caller.name, session.record.target, request_id]);
            SessionId(xxh3_128(key.to_string().as_bytes()))
        });
        let start = Acknowledgement {
            offset: 0,
            version: table.snapshot.version(),
        };
        let intake = self.appender.create_intake(&session)?;
        let queue = self.appender.get_queue(session, &table.snapshot);
        let offset_key = OffsetKey::Unnamed {
            txn_id: format!("{FLUSH_TXN_PREFIX}{flush_id}").into(),
        };
        let context = self.build_context(caller, queue, intake, offset_key, start);
        drop(table);
        context.receive_appends(inputs).await;
        context.progress.check()?;
        Ok(context.progress.get_version())
    }
}
