//! Opens and resumes streams, and checks their permissions.

use std::sync::Arc;
use std::time::Duration;

use futures::Stream;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;
use tunnel_store::inherit_retry_timeout;
use tunnel_table::channels::{ChannelName, ChannelState, check_epoch, find_channel};
use tunnel_table::{
    Catalog, GroupMember, Operation, OperationRecord, STREAM_TXN_PREFIX, Snapshot, Table,
    build_table_not_found_error, get_file_name,
};
use tunnel_types::{
    Error, ErrorKind, Result, SchemaMode, SessionId, Target, UpsertOptions, WriteMode, bail,
};

use super::admission::plan_write;
use super::appender::Appender;
use super::batch_intake::BatchIntake;
use super::identity::{StreamIdentity, compute_schema_hash, plan_resumed_stream};
use super::progress::{Acknowledgement, StreamProgress};
use super::queue::AppendQueue;
use super::receiver::{OffsetKey, StreamContext, StreamInput};
use crate::auth::{Authenticator, Caller};
use crate::service::upload::{
    CreateUploadRequest, UploadSession, find_writable_table, plan_session,
};
use crate::stream_limiter::StreamLimiter;

/// A day, as the difference of two session ids, whose first 48 bits count milliseconds.
const MAX_CLOCK_SKEW: u128 = 86_400_000 << 80;

pub(crate) struct OpenStreamRequest {
    pub(crate) target: Target,
    pub(crate) channel: Option<ChannelName>,
    /// Merges the rows by key. A stream into a table with a primary key does so without it too.
    pub(crate) upsert: Option<UpsertOptions>,
    pub(crate) resume: Option<StreamResume>,
}

/// Continues a stream whose connection was lost.
pub(crate) struct StreamResume {
    pub(crate) identity: StreamIdentity,
    /// The last offset that was sent to the client.
    pub(crate) offset: u64,
}

/// The first response of a stream.
pub(crate) struct OpenedStream {
    pub(crate) identity: StreamIdentity,
    pub(crate) offset: u64,
    pub(crate) position: String,
    pub(crate) version: u64,
    /// Has the stream's target, columns and key.
    pub(crate) session: Arc<UploadSession>,
}

/// Serves streams. A stream requires the permission that an upload of its rows does.
pub(crate) struct StreamService {
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) authenticator: Arc<Authenticator>,
    pub(crate) appender: Arc<Appender>,
    pub(crate) limiter: Arc<StreamLimiter>,
    pub(crate) idle_timeout: Duration,
    /// Ends every stream with a retryable error, after committing its complete appends.
    pub(crate) shutdown_signal: CancellationToken,
}

impl StreamService {
    /// Opens a stream, and commits the appends of `inputs` in the background. The acknowledgements
    /// end after the last append's, or with the stream's error.
    pub(crate) async fn open_stream<I>(
        &self,
        caller: Caller,
        request: OpenStreamRequest,
        inputs: I,
    ) -> Result<(
        OpenedStream,
        impl Stream<Item = Result<Acknowledgement>> + use<I>,
    )>
    where
        I: Stream<Item = Result<StreamInput>> + Unpin + Send + 'static,
    {
        let OpenStreamRequest {
            target,
            channel,
            upsert,
            resume,
        } = request;
        let catalog = &self.catalog;
        let request = build_upload_request(target, upsert);
        let table = find_writable_table(catalog, &caller, &request).await?;
        let table = table.ok_or_else(|| build_table_not_found_error(&request.target.table))?;
        let slot = self.limiter.acquire_slot()?;
        let record = match &resume {
            Some(resume) => {
                plan_resumed_stream(catalog, &caller, request, &table, &resume.identity).await?
            }
            None => plan_session(catalog, &caller, request, Some(&table)).await?,
        };
        plan_write(&record, &table.snapshot)?;
        let session = self.appender.build_session(record);
        let mut identity = match &resume {
            Some(resume) => resume.identity.clone(),
            None => StreamIdentity {
                table_id: table.snapshot.table_id().into(),
                id: session.id,
                epoch: 0,
                schema_version: table.snapshot.version(),
                schema_hash: compute_schema_hash(&session.record)?,
            },
        };
        let now_id = session.id;
        let intake = self.appender.create_intake(&session)?;
        let queue = self.appender.get_queue(session, &table.snapshot);

        let txn_id = format!("{STREAM_TXN_PREFIX}{}", identity.id);
        let start = match (&resume, &channel) {
            (None, Some(name)) => open_channel(catalog, &caller, table, name, now_id).await?,
            (None, None) => StreamStart::new(&table.snapshot, ChannelState::default(), now_id),
            (Some(resume), _) => {
                let state = find_resumed_state(&table.snapshot, channel.as_ref(), &txn_id, resume)?;
                StreamStart::new(&table.snapshot, state, now_id)
            }
        };
        if let Some(order_id) = start.last_order_id {
            queue.raise_order_id(order_id);
        }
        let ChannelState {
            epoch,
            offset,
            position,
        } = start.state;
        identity.epoch = epoch;
        let version = start.version;
        caller.log_audit_event(
            "open-stream",
            &queue.session.record.target,
            format_args!(
                "stream {} channel {:?} epoch {epoch} offset {offset}",
                identity.id,
                channel.as_ref().map_or("", ChannelName::as_str)
            ),
        );
        let opened = OpenedStream {
            identity,
            offset,
            position,
            version,
            session: queue.session.clone(),
        };
        let offset_key = match channel {
            Some(name) => OffsetKey::Channel { name, epoch },
            None => OffsetKey::Unnamed {
                txn_id: txn_id.into(),
            },
        };
        let start = Acknowledgement { offset, version };
        let context = self.build_context(caller, queue, intake, offset_key, start);
        let acknowledgements = context.progress.subscribe();
        let receiving = async move {
            context.receive_appends(inputs).await;
            drop(slot);
        };
        // Not a background task, which would keep the process alive while the client is idle.
        tokio::spawn(inherit_retry_timeout(receiving).in_current_span());
        Ok((opened, acknowledgements))
    }

    pub(super) fn build_context(
        &self,
        caller: Caller,
        queue: Arc<AppendQueue>,
        intake: BatchIntake,
        offset_key: OffsetKey,
        start: Acknowledgement,
    ) -> StreamContext {
        StreamContext {
            appender: self.appender.clone(),
            authenticator: self.authenticator.clone(),
            shutdown_signal: self.shutdown_signal.clone(),
            idle_timeout: self.idle_timeout,
            caller,
            queue,
            intake,
            offset_key,
            progress: StreamProgress::new(start),
        }
    }
}

pub(super) fn build_upload_request(
    target: Target,
    upsert: Option<UpsertOptions>,
) -> CreateUploadRequest {
    CreateUploadRequest {
        target,
        mode: WriteMode::Append,
        label: None,
        new_table_schema: None,
        new_table_store: None,
        existing_partitions_only: false,
        schema_mode: SchemaMode::Keep,
        input_schema: None,
        upsert,
    }
}

/// Where a stream's connection begins.
struct StreamStart {
    state: ChannelState,
    version: u64,
    /// The stream's next files must sort after those whose names start with this id.
    last_order_id: Option<SessionId>,
}

impl StreamStart {
    /// `now_id` was generated just now. A replica whose clock is ahead may have written the stream's
    /// earlier files, while a name that is far ahead is another engine's.
    fn new(snapshot: &Snapshot, state: ChannelState, now_id: SessionId) -> Self {
        let parse_order_id = |key: &String| {
            let (id, _) = get_file_name(key).split_once('-')?;
            let id = u128::from_str_radix(id, 16).ok()?;
            (id < now_id.0.saturating_add(MAX_CLOCK_SKEW)).then_some(id)
        };
        let keys = (state.offset > 0).then(|| snapshot.files().keys());
        let order_ids = keys.into_iter().flatten().filter_map(parse_order_id);
        Self {
            last_order_id: order_ids.max().map(SessionId),
            version: snapshot.version(),
            state,
        }
    }
}

/// Raises the epoch of the channel `name`, unless another writer has raised it since `table` was
/// loaded. A delayed attempt therefore cannot fence its own retry.
async fn open_channel(
    catalog: &Arc<Catalog>,
    caller: &Caller,
    table: Table,
    name: &ChannelName,
    now_id: SessionId,
) -> Result<StreamStart> {
    let expected_epoch = find_channel(&table.snapshot, name).map(|state| state.epoch);
    let member = GroupMember::new(catalog, table.log.location())?;
    drop(table);
    let name = name.clone();
    let user = caller.name.clone();
    let commit = member.commit(move |entry| {
        let snapshot = entry.snapshot();
        let state = entry.channels().find_state(snapshot, &name);
        if state.map(|state| state.epoch) != expected_epoch {
            bail!(
                Unavailable,
                "the channel {name} was opened concurrently; open it again"
            );
        }
        let now_millis = entry.now_millis();
        let state = entry.channels_mut().open(snapshot, &name, now_millis);
        entry.record_operation(OperationRecord {
            operation: Operation::OpenChannel {
                name: name.as_str().into(),
            },
            user: user.clone(),
            row_count: 0,
            file_count: 0,
        });
        Ok(StreamStart {
            version: entry.version(),
            ..StreamStart::new(snapshot, state, now_id)
        })
    });
    // Opening a channel twice is harmless.
    commit.await.map_err(|error: Error| match error.kind() {
        ErrorKind::OutcomeUnknown => error.with_kind(ErrorKind::Unavailable),
        _ => error,
    })
}

/// Returns the committed state of a resumed stream. `txn_id` applies if it has no channel.
fn find_resumed_state(
    snapshot: &Snapshot,
    channel: Option<&ChannelName>,
    txn_id: &str,
    resume: &StreamResume,
) -> Result<ChannelState> {
    let epoch = resume.identity.epoch;
    let state = match channel {
        Some(name) => check_epoch(name, find_channel(snapshot, name), epoch)?,
        None if epoch != 0 => bail!(
            Invalid,
            "the stream was opened with a channel; set `channel` to resume it"
        ),
        None => ChannelState {
            offset: (snapshot.get_txn_version(txn_id))
                .map_or(resume.offset, |offset| offset as u64),
            ..ChannelState::default()
        },
    };
    if state.offset < resume.offset {
        bail!(
            Conflict,
            "the table has the stream's rows up to offset {}, but offset {} was acknowledged, as when a backup is restored; open a new stream, and send the rows after offset {} again",
            state.offset,
            resume.offset,
            state.offset
        );
    }
    Ok(state)
}
