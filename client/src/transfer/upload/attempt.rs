//! The schema with which one attempt at an upload reads the input.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tunnel_formats::input::{InferenceScope, InferredSchema, ReadContext};
use tunnel_proto::InvalidChunkError;
use tunnel_table::upsert::remove_predicate_columns;
use tunnel_types::evolution::{describe_evolution, evolve_schema};
use tunnel_types::{Error, Result, Schema, SchemaMode, Type, format_name, sanitize_column_name};

use super::input::UploadInput;
use super::result::UploadResult;
use crate::session::{SessionOptions, UploadSession};

/// A larger input takes too long to send again, so its verification is not deferred.
const MAX_DEFERRED_INPUT_BYTES: u64 = 4 << 30;

/// The optimizations that an attempt uses. They affect its blocks, so a resumed run must use the same.
#[derive(Clone, Copy)]
pub(super) struct ReadPolicy {
    pub(super) inference_scope: InferenceScope,
    /// Whether only the server verifies the Parquet row groups that pass through.
    pub(super) defers_verification: bool,
    /// See [`ReadContext::allow_partial_passthrough`].
    pub(super) allow_partial_passthrough: bool,
}

impl ReadPolicy {
    /// Returns the policy of a new upload's first attempt.
    pub(super) fn new(input: &UploadInput<'_>) -> Self {
        // A worker cannot replace its session, and a tracker supplies its records only once.
        let can_start_again = input.options.worker.is_none() && input.tracker.is_none();
        let is_small = |size_bytes| size_bytes <= MAX_DEFERRED_INPUT_BYTES;
        Self {
            inference_scope: InferenceScope::Sample,
            defers_verification: can_start_again && input.get_size_bytes().is_some_and(is_small),
            // A shard has no journal to record this, and would have to cut the slices of all others.
            allow_partial_passthrough: input.options.shard().is_none(),
        }
    }
}

/// How one attempt reads the input. Another attempt follows if a sample's types prove too narrow, if
/// the server rejects a row group that it did not verify, or if the schema that it evolves has changed.
pub(super) struct Attempt {
    /// The table's schema before the upload, if the table exists and was looked up.
    pub(super) existing_schema: Option<Schema>,
    /// The table's schema after the upload, if it is known before a session is open.
    pub(super) schema: Option<Schema>,
    pub(super) read_policy: ReadPolicy,
    pub(super) context: Arc<ReadContext>,
    schema_mode: SchemaMode,
    /// Set if the upload creates the table or changes its schema.
    inferred: Option<InferredSchema>,
}

impl Attempt {
    pub(super) async fn new(
        input: &UploadInput<'_>,
        existing_schema: Option<&Schema>,
        read_policy: ReadPolicy,
    ) -> Result<Self> {
        let inference_scope = read_policy.inference_scope;
        let options = input.options;
        let schema_mode = options.session.schema_mode;
        schema_mode.resolve_write_mode(options.session.mode, input.target)?;
        let inferred = match (existing_schema, schema_mode, &options.create) {
            (None, _, Some(create)) => {
                let inferred = input.infer_schema(create, inference_scope).await?;
                report_text_ordering(input, &inferred.schema);
                Some(inferred)
            }
            (Some(schema), SchemaMode::Evolve, _) => {
                let mut inferred = input.infer_evolved_columns(schema, inference_scope).await?;
                if let Some(upsert) = &options.session.upsert {
                    remove_predicate_columns(&mut inferred.schema, schema, upsert)?;
                }
                Some(inferred)
            }
            (Some(_), SchemaMode::Overwrite, _) => {
                let overrides = &options.schema_overrides;
                Some(input.infer_schema(overrides, inference_scope).await?)
            }
            (None, _, None) | (Some(_), SchemaMode::Keep, _) => None,
        };
        let schema = match (existing_schema, &inferred) {
            (Some(schema), Some(inferred)) if schema_mode == SchemaMode::Evolve => {
                Some(evolve_schema(schema, &inferred.schema.columns)?)
            }
            (_, Some(inferred)) => Some(inferred.schema.clone()),
            (_, None) => existing_schema.cloned(),
        };
        Ok(Self {
            existing_schema: existing_schema.cloned(),
            schema,
            read_policy,
            context: input.create_read_context_with_passthrough(
                inferred.as_ref(),
                read_policy.defers_verification.then(Arc::default),
                read_policy.allow_partial_passthrough,
            ),
            schema_mode,
            inferred,
        })
    }

    /// Returns whether the server rejected a chunk, and a row group was sent unverified. Decoding
    /// that file then either succeeds or names the bad row.
    pub(super) fn may_have_sent_invalid_chunks(&self, error: &Error) -> bool {
        let has_passed_through = self.context.unverified_passthrough.as_ref();
        InvalidChunkError::is_source_of(error)
            && has_passed_through.is_some_and(|flag| flag.load(Relaxed))
    }

    /// Returns whether the inferred schema is void if the table exists after all.
    pub(super) fn only_creates_table(&self) -> bool {
        self.inferred.is_some() && self.schema_mode == SchemaMode::Keep
    }

    pub(super) fn build_session_options(&self, options: &SessionOptions) -> SessionOptions {
        let mut options = options.clone();
        if let Some(inferred) = &self.inferred {
            if self.existing_schema.is_none() {
                options.create = Some(inferred.schema.clone());
            }
            if self.schema_mode != SchemaMode::Keep {
                options.input_schema = Some(inferred.schema.clone());
            }
        }
        options
    }

    /// Returns whether `session` evolves a table that another writer has created since the lookup,
    /// or in which it has given one of the input's columns another type.
    pub(super) fn is_outdated_by(&self, session: &UploadSession) -> bool {
        let (SchemaMode::Evolve, Some(inferred)) = (self.schema_mode, &self.inferred) else {
            return false;
        };
        if self.existing_schema.is_none() {
            return !session.initial_status().creates_table;
        }
        let find_column = session.schema().build_column_lookup();
        inferred.schema.columns.iter().any(|column| {
            !find_column(&column.name).is_ok_and(|actual| actual.data_type == column.data_type)
        })
    }

    /// Sends the notices about the inferred schema, and adds its changes to `result`.
    pub(super) fn report_schema(
        &self,
        input: &UploadInput<'_>,
        result: UploadResult,
    ) -> UploadResult {
        let Some(inferred) = &self.inferred else {
            return result;
        };
        let progress = &input.options.job.progress;
        let (SchemaMode::Evolve, Some(existing_schema), Some(schema)) =
            (self.schema_mode, &self.existing_schema, &self.schema)
        else {
            inferred.emit_notices(input.target, progress);
            return result;
        };
        if result.committed.is_some_and(|commit| commit.duplicate) {
            return result;
        }
        inferred.emit_column_notices(progress);
        UploadResult {
            schema_changes: describe_evolution(existing_schema, schema),
            ..result
        }
    }
}

/// Sends a notice if `order_by` is inferred as text, as one stray value in a numeric column causes.
fn report_text_ordering(input: &UploadInput<'_>, schema: &Schema) {
    let upsert = input.options.session.upsert.as_ref();
    if let Some(name) = upsert.and_then(|upsert| upsert.order_by.as_ref())
        && let Ok(column) = schema.find_column(&sanitize_column_name(name))
        && column.data_type == Type::STRING
    {
        input.notices.emit_once("text_ordering", || {
            format!(
                "`order_by` column {} is STRING, so it is compared by bytes, and \"9\" wins over \"10\"; for numbers or times, set its type with `types`",
                format_name(&column.name)
            )
        });
    }
}
