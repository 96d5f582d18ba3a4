//! Upsert sessions. Each flush is a block that follows the earlier ones, so a key's last record wins.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use arrow_array::types::{Int8Type, Int64Type};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use tunnel_codec::Layout;
use tunnel_types::{Column, Result, Type, UpsertOptions, WriteMode, bail, error};
use xxhash_rust::xxh3::xxh3_64;

use super::request_body::{BodyEvent, decode_body};
use super::session::{
    RETRY_ID_HEADER, create_session, describe_schema, format_slot_address, get_header,
    get_quota_name, load_session, resolve_write_target,
};
use crate::auth::Permission;
use crate::frontend::maxcompute::context::MaxComputeContext;
use crate::frontend::maxcompute::error::ApiResult;
use crate::frontend::maxcompute::request::ApiRequest;
use crate::frontend::maxcompute::response::{
    ApiResponse, build_empty_response, build_json_response,
};
use crate::service::upload::{BlockMessage, Outcome, UploadSession, build_mixed_updates_error};

const OPERATION_COLUMN: &str = "__operation";
/// Lists the indexes of the columns that a record updates. It is empty if that is all of them.
const VALUE_COLUMNS_COLUMN: &str = "__value_cols";
const UPSERT_OPERATION: i8 = b'U' as i8;
const DELETE_OPERATION: i8 = b'D' as i8;

pub(super) async fn create_upsert(
    context: &MaxComputeContext,
    request: &mut ApiRequest,
) -> ApiResult<ApiResponse> {
    let (table, target) = resolve_write_target(context, request, Permission::Write).await?;
    let snapshot = &table.snapshot;
    if snapshot.get_primary_key()?.is_none()
        || snapshot.schema().find_column(OPERATION_COLUMN).is_ok()
    {
        let error = error!(
            Invalid,
            "an upsert session needs a table with a primary key and no column {OPERATION_COLUMN}, which {} is not; use an upload session",
            target.table
        );
        return Err(error.into());
    }
    let options = UpsertOptions {
        delete_where: Some(format_delete_predicate()),
        ..UpsertOptions::default()
    };
    let mode = WriteMode::Append;
    let upload = create_session(context, request, table, target, mode, Some(options)).await?;
    Ok(describe_upsert(request, &upload.session, None))
}

pub(super) async fn get_upsert(
    context: &MaxComputeContext,
    request: &mut ApiRequest,
) -> ApiResult<ApiResponse> {
    let session = load_upsert(context, request).await?;
    let outcome = context.services.uploads.resolve_outcome(&session).await?;
    Ok(describe_upsert(request, &session, outcome))
}

pub(super) async fn flush_upsert(
    context: &MaxComputeContext,
    request: &mut ApiRequest,
) -> ApiResult<ApiResponse> {
    let session = load_upsert(context, request).await?;
    let caller = request.caller.clone();
    let request_hash = get_header(request, RETRY_ID_HEADER).map(|id| xxh3_64(id.as_bytes()));
    let mut translator = ChangeTranslator::new(&session)?;
    let messages = decode_body(
        request,
        &translator.list_wire_columns(),
        &context.memory_pool,
    )?
    .map(move |event| translator.translate_event(event?))
    .map_ok(|messages| stream::iter(messages).map(Ok))
    .try_flatten();
    let uploads = &context.services.uploads;
    uploads
        .append_block(
            &caller,
            &session,
            request_hash,
            "MaxCompute".into(),
            messages,
        )
        .await?;
    Ok(build_empty_response())
}

pub(super) async fn commit_upsert(
    context: &MaxComputeContext,
    request: &mut ApiRequest,
) -> ApiResult<ApiResponse> {
    let session = load_upsert(context, request).await?;
    let uploads = &context.services.uploads;
    let summary = uploads
        .commit_sealed_blocks(&request.caller, &session)
        .await?;
    Ok(describe_upsert(
        request,
        &session,
        Some(Outcome::Committed(summary)),
    ))
}

pub(super) async fn abort_upsert(
    context: &MaxComputeContext,
    request: &mut ApiRequest,
) -> ApiResult<ApiResponse> {
    let session = load_upsert(context, request).await?;
    let uploads = &context.services.uploads;
    uploads.abort_upload(&request.caller, session.id).await?;
    Ok(describe_upsert(request, &session, Some(Outcome::Aborted)))
}

fn format_delete_predicate() -> String {
    format!("{OPERATION_COLUMN} = {DELETE_OPERATION}")
}

async fn load_upsert(
    context: &MaxComputeContext,
    request: &ApiRequest,
) -> ApiResult<UploadSession> {
    // Clients take the code `UpsertSessionNotFound` for a successful commit.
    let session = load_session(
        context,
        request,
        Permission::Write,
        "upsertid",
        "NoSuchUpload",
    );
    let session = session.await?;
    let is_upsert_session = session.record.upsert.as_ref().is_some_and(|spec| {
        spec.delete_where == Some(format_delete_predicate())
            && spec.update_columns.is_none()
            && spec.predicate_columns.len() == 1
    });
    if !is_upsert_session {
        let error = error!(
            Invalid,
            "session {} was not created as an upsert session; check `upsertid`", session.id
        );
        return Err(error.into());
    }
    Ok(session)
}

fn describe_upsert(
    request: &ApiRequest,
    session: &UploadSession,
    outcome: Option<Outcome>,
) -> ApiResponse {
    let record = &session.record;
    let status = match outcome {
        None => "normal",
        Some(Outcome::Committed(_)) => "committed",
        Some(Outcome::Aborted) => "aborted",
        Some(Outcome::Expired) => "expired",
        Some(Outcome::Failed(_)) => "critical",
    };
    let key = record.upsert.iter().flat_map(|spec| &spec.key);
    let hash_key = key.filter(|name| !record.schema.is_partition_column(name));
    build_json_response(&json!({
        "id": session.id,
        "status": status,
        "schema": describe_schema(&record.schema),
        "hash_key": Vec::from_iter(hash_key),
        "hasher": "default",
        "enable_partial_update": true,
        "slots": [{"slot_id": "0", "worker_addr": format_slot_address(request), "buckets": [0]}],
        "quota_name": get_quota_name(request),
    }))
}

/// Converts the records of one flush to the session's batch columns.
struct ChangeTranslator {
    /// Has the table's columns, and then [`OPERATION_COLUMN`].
    layout: Arc<Layout>,
    table_column_count: usize,
    /// The indexes of the columns that each record so far updates, without those of the key.
    updated_indexes: Option<BTreeSet<usize>>,
    key_indexes: BTreeSet<usize>,
}

impl ChangeTranslator {
    fn new(session: &UploadSession) -> Result<Self> {
        let layout = session.build_batch_layout()?;
        let key = session.record.upsert.iter().flat_map(|spec| &spec.key);
        let find_index = |name: &String| {
            let mut columns = layout.columns().iter();
            columns.position(|column| column.name == *name)
        };
        Ok(Self {
            key_indexes: key.filter_map(find_index).collect(),
            table_column_count: layout.columns().len() - 1,
            updated_indexes: None,
            layout,
        })
    }

    fn list_wire_columns(&self) -> Vec<Column> {
        let index_list = Type::Array(Type::BigInt.into());
        let extra_columns = [
            Column::new("__version", Type::BigInt),
            Column::new("__app_version", Type::BigInt),
            Column::new(OPERATION_COLUMN, Type::TinyInt),
            Column::new("__key_cols", index_list.clone()),
            Column::new(VALUE_COLUMNS_COLUMN, index_list),
        ];
        [
            &self.layout.columns()[..self.table_column_count],
            &extra_columns,
        ]
        .concat()
    }

    fn translate_event(&mut self, mut event: BodyEvent) -> Result<Vec<BlockMessage>> {
        match &mut event {
            BodyEvent::Batch(batch) => batch.rows = self.translate_batch(&batch.rows)?,
            BodyEvent::Progress => {}
            BodyEvent::End => {
                if let Some(indexes) = &self.updated_indexes {
                    let indexes = indexes.union(&self.key_indexes);
                    let names = indexes.map(|&index| self.layout.columns()[index].name.clone());
                    return Ok(vec![
                        BlockMessage::UpdateColumns(names.collect()),
                        event.into(),
                    ]);
                }
            }
        }
        Ok(vec![event.into()])
    }

    fn translate_batch(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        let (columns, [_, _, operations, _, index_lists]) =
            batch.columns().split_at(self.table_column_count)
        else {
            bail!(Internal, "an upsert's batch lacks its five extra columns");
        };
        let operations = operations.as_primitive::<Int8Type>();
        let index_lists = index_lists.as_list::<i32>();
        let all_indexes = index_lists.values().as_primitive::<Int64Type>().values();
        let mut previous_indexes = None;
        for (operation, offsets) in operations.iter().zip(index_lists.offsets().windows(2)) {
            let indexes = match operation {
                Some(UPSERT_OPERATION) => &all_indexes[offsets[0] as usize..offsets[1] as usize],
                Some(DELETE_OPERATION) => &[],
                _ => bail!(
                    BadData,
                    "a record's {OPERATION_COLUMN} is {}; expected {UPSERT_OPERATION} to upsert or {DELETE_OPERATION} to delete",
                    operation.map_or("NULL".into(), |code| code.to_string())
                ),
            };
            if previous_indexes.replace(indexes) != Some(indexes) {
                self.check_updated_columns(indexes)?;
            }
        }
        let operations = operations.unary::<_, Int64Type>(i64::from);
        let columns = [columns, &[Arc::new(operations)]].concat();
        Ok(RecordBatch::try_new(
            self.layout.arrow_schema().clone(),
            columns,
        )?)
    }

    /// Fails unless a record that lists `indexes` updates the same columns as the earlier ones.
    fn check_updated_columns(&mut self, indexes: &[i64]) -> Result<()> {
        let column_count = self.table_column_count;
        if let Some(index) = indexes
            .iter()
            .find(|index| !(0..column_count as i64).contains(index))
        {
            bail!(
                BadData,
                "a record's {VALUE_COLUMNS_COLUMN} has the column id {index}; expected less than {column_count}"
            );
        }
        let mut updated_indexes: BTreeSet<_> = match indexes {
            [] => (0..column_count).collect(),
            _ => indexes.iter().map(|&index| index as usize).collect(),
        };
        updated_indexes.retain(|index| !self.key_indexes.contains(index));
        match &self.updated_indexes {
            Some(expected) if *expected != updated_indexes => Err(build_mixed_updates_error()),
            _ => {
                self.updated_indexes = Some(updated_indexes);
                Ok(())
            }
        }
    }
}
