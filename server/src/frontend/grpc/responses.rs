//! Converts domain types to `tunnel.v1` responses.

use tunnel_proto::v1;
use tunnel_table::{LocationState, VersionSummary};
use tunnel_types::{Schema, Target};

use crate::auth::TokenRecord;
use crate::service::ddl::StatementResult;
use crate::service::download::{DownloadInfo, OpenDownload};
use crate::service::maintenance::{CheckReport, IntegrityProblem, TableDescription, VacuumReport};
use crate::service::migration::{MoveState, MoveStatus};
use crate::service::token::IssuedToken;
use crate::service::upload::{BlockInfo, CommitSummary, Outcome, SessionRecord, UploadInfo};

fn encode_batch_columns(target: &Target, schema: &Schema) -> Vec<v1::Column> {
    target
        .get_batch_columns(schema)
        .iter()
        .map(Into::into)
        .collect()
}

/// Encodes the columns of the batches that a client sends for `record`.
pub(super) fn encode_input_columns(record: &SessionRecord) -> Vec<v1::Column> {
    let upsert = record.upsert.as_ref();
    let input_schema = upsert.map(|spec| spec.build_input_schema(&record.schema));
    encode_batch_columns(
        &record.target,
        input_schema.as_ref().unwrap_or(&record.schema),
    )
}

/// Encodes an upload as `ListUploads` returns it.
pub(super) fn encode_upload_without_schema(info: UploadInfo) -> v1::Upload {
    let record = info.session.record;
    let is_split_by_server = record.is_split_by_server();
    let mut upload = v1::Upload {
        session: info.session.id.to_string(),
        target: Some((&record.target).into()),
        mode: v1::Mode::from(record.mode).into(),
        label: record.label.unwrap_or_default(),
        blocks: info.blocks.into_iter().map(Into::into).collect(),
        expires_at: info.expires_at,
        creates_table: record.new_table_id.is_some(),
        schema_mode: v1::SchemaMode::from(record.schema_mode).into(),
        upsert: record
            .upsert
            .map(|spec| v1::Upsert::new(spec, is_split_by_server)),
        ..v1::Upload::default()
    };
    let state = match info.outcome {
        None => v1::UploadState::Open,
        Some(Outcome::Aborted) => v1::UploadState::Aborted,
        Some(Outcome::Expired) => v1::UploadState::Expired,
        Some(Outcome::Committed(summary)) => {
            upload.committed = Some(summary.into());
            v1::UploadState::Committed
        }
        Some(Outcome::Failed(cause)) => {
            upload.failure = cause.to_string();
            v1::UploadState::Failed
        }
    };
    upload.set_state(state);
    upload
}

impl From<UploadInfo> for v1::Upload {
    fn from(info: UploadInfo) -> Self {
        let record = &info.session.record;
        let schema = Some((&record.schema).into());
        let columns = encode_input_columns(record);
        Self {
            schema,
            columns,
            ..encode_upload_without_schema(info)
        }
    }
}

impl From<BlockInfo> for v1::Block {
    fn from(info: BlockInfo) -> Self {
        Self {
            block: info.block_id.0,
            attempt: info.attempt_number,
            sealed: info.is_sealed,
            rows: info.row_count,
            crc32: info.crc,
            bytes: info.size_bytes,
            source: info.source,
        }
    }
}

impl From<CommitSummary> for v1::Committed {
    fn from(summary: CommitSummary) -> Self {
        Self {
            version: summary.version,
            rows: summary.row_count,
            blocks: summary.block_count,
            bytes: summary.size_bytes,
            duplicate: summary.is_duplicate,
            inserted: summary.merge_counts.map(|counts| counts.inserted),
            updated: summary.merge_counts.map(|counts| counts.updated),
            deleted: summary.merge_counts.map(|counts| counts.deleted),
        }
    }
}

impl From<DownloadInfo> for v1::Download {
    fn from(info: DownloadInfo) -> Self {
        Self {
            session: info.id.to_string(),
            target: Some((&info.target).into()),
            version: info.version,
            schema: Some((&info.schema).into()),
            columns: encode_batch_columns(&info.target, &info.schema),
            rows: info.row_count,
            bytes: info.size_bytes,
            splits: info.splits,
            table_id: info.table_id,
            predicate: info.filter.predicate.unwrap_or_default(),
            limit: info.filter.limit,
            since_version: info
                .since_version
                .map_or_else(String::new, |version| version.to_string()),
            changes: info.changes,
            as_of: None,
            location: info.location,
            inline_rows: info.inline_messages.into_iter().map(Into::into).collect(),
        }
    }
}

impl From<OpenDownload> for v1::OpenDownload {
    fn from(download: OpenDownload) -> Self {
        Self {
            session: download.id.to_string(),
            target: Some((&download.target).into()),
            version: download.version,
            user: download.user,
            renewed_at: download.renewed_at,
        }
    }
}

impl From<StatementResult> for v1::SqlResult {
    fn from(result: StatementResult) -> Self {
        let encode_row = |values: Vec<String>| v1::TextRow {
            cells: values
                .into_iter()
                .map(|text| v1::Cell { text: Some(text) })
                .collect(),
        };
        match result {
            StatementResult::Message(message) => Self {
                message,
                ..Self::default()
            },
            StatementResult::Deleted { message, row_count } => Self {
                message,
                row_count: Some(row_count),
                ..Self::default()
            },
            StatementResult::Rows { columns, rows } => Self {
                columns,
                rows: rows.into_iter().map(encode_row).collect(),
                ..Self::default()
            },
            StatementResult::Select {
                columns,
                download,
                limit,
            } => Self {
                columns,
                download: Some((*download).into()),
                limit,
                ..Self::default()
            },
            StatementResult::RowCount { alias, row_count } => Self {
                columns: vec![alias],
                rows: Vec::from_iter(row_count.map(|count| encode_row(vec![count.to_string()]))),
                row_count,
                ..Self::default()
            },
        }
    }
}

impl From<TableDescription> for v1::Description {
    fn from(description: TableDescription) -> Self {
        let primary_key = description.primary_key.as_ref();
        Self {
            target: Some((&description.target).into()),
            location: description.url,
            store: description.store,
            attached: description.is_attached,
            primary_key: primary_key.map_or_default(|key| key.columns.clone()),
            order_by: primary_key.and_then(|key| key.order_by.clone()),
            version: description.version,
            schema: Some((&description.schema).into()),
            rows: description.row_count,
            bytes: description.size_bytes,
            files: description.file_count,
            partitions: description.partition_count,
            optimize_due: description.is_optimize_due,
            lifecycle_days: description.lifecycle_days,
        }
    }
}

pub(super) fn encode_version(summary: VersionSummary) -> v1::Version {
    v1::Version {
        version: summary.version,
        time: summary.timestamp_millis,
        operation: summary.operation,
        user: summary.user,
        session: summary.writer_id,
        label: summary.label,
        rows_added: summary.added_row_count,
        rows_removed: summary.removed_row_count,
        files_added: summary.added_file_count,
        files_removed: summary.removed_file_count,
    }
}

impl From<VacuumReport> for v1::VacuumedTable {
    fn from(report: VacuumReport) -> Self {
        let mut message = Self {
            table: report.table.to_string(),
            ..Self::default()
        };
        match report.result {
            Err(error) => message.error = error.to_string(),
            Ok(summary) => {
                message.location = summary.url;
                message.files = summary.files.file_count;
                message.bytes = summary.files.size_bytes;
                message.log_files = summary.log_files.file_count;
                message.log_bytes = summary.log_files.size_bytes;
                for (reason, objects) in summary.kept.iter() {
                    message.kept.push(v1::KeptObjects {
                        reason: reason.name().into(),
                        message: objects.format_message(reason),
                        files: objects.file_count,
                        bytes: objects.size_bytes,
                    });
                }
                message.versions_remain = summary.versions_remain;
                message.warnings = summary.warnings;
                match summary.state {
                    LocationState::Live => {}
                    LocationState::Dropped => message.dropped = true,
                    LocationState::Moved => message.moved = true,
                    LocationState::CancelledMove => message.cancelled = true,
                }
            }
        }
        message
    }
}

impl From<CheckReport> for v1::Checked {
    fn from(report: CheckReport) -> Self {
        Self {
            table: report.table,
            location: report.url,
            version: report.version,
            files: report.file_count,
            bytes: report.size_bytes,
            bytes_checked: report.checked_bytes,
            rows: report.row_count,
            problems: report.problems.into_iter().map(Into::into).collect(),
            done: report.is_done,
        }
    }
}

impl From<IntegrityProblem> for v1::Problem {
    fn from(problem: IntegrityProblem) -> Self {
        Self {
            file: problem.file_url,
            message: problem.message,
            first_row: problem.first_row,
            rows: problem.row_count,
            partition: problem.partition,
        }
    }
}

impl From<MoveStatus> for v1::Move {
    fn from(status: MoveStatus) -> Self {
        let state = match status.state {
            MoveState::Copying => v1::MoveState::Copying,
            MoveState::Switched => v1::MoveState::Switched,
            MoveState::Cancelled => v1::MoveState::Cancelled,
        };
        Self {
            table: status.table.to_string(),
            state: state.into(),
            from_store: status.source_store,
            to_store: status.destination_store,
            location: status.destination_url,
            started_at: status.started_at_millis,
            files: status.file_count,
            bytes: status.size_bytes,
            files_copied: status.copied_file_count,
            bytes_copied: status.copied_bytes,
        }
    }
}

impl From<TokenRecord> for v1::Token {
    fn from(record: TokenRecord) -> Self {
        Self {
            name: record.name,
            grants: record.grants,
            created_at: record.created_at,
            expires_at: record.expires_at,
            secret: String::new(),
            access_id: record.access_key.map_or_default(|key| key.id),
            access_key: String::new(),
        }
    }
}

impl From<IssuedToken> for v1::Token {
    fn from(token: IssuedToken) -> Self {
        Self {
            secret: token.secret,
            access_key: token.access_secret.unwrap_or_default(),
            ..token.record.into()
        }
    }
}
