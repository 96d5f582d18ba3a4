//! An upload's sources and options, and the state that each pass over them needs.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tunnel_codec::BatchEncoding;
use tunnel_codec::mapping::Destination;
use tunnel_formats::Format;
use tunnel_formats::input::{
    InferenceScope, InferredSchema, Notices, ReadContext, Source, infer_evolved_columns,
    infer_table_schema,
};
use tunnel_jobs::Journal;
use tunnel_proto::v1::Block;
use tunnel_runtime::progress::{ProgressEvent, ProgressUnit};
use tunnel_runtime::run_blocking;
use tunnel_types::{Result, Schema, Target};

use super::bad_records::BadRecordWriter;
use super::block_plan::BlockPlan;
use super::create::CreateTableOptions;
use super::fingerprint::Fingerprint;
use super::load_tracker::LoadTracker;
use super::options::{ScanMode, UploadOptions};
use super::pipeline::Pipeline;

/// Caps a task's bad record limit, so that arithmetic on it cannot overflow.
pub(crate) const MAX_BAD_RECORD_LIMIT: u64 = 1 << 40;

pub(super) struct UploadInput<'a> {
    pub(super) sources: Arc<[Box<dyn Source>]>,
    pub(super) target: &'a Target,
    pub(super) options: &'a UploadOptions,
    pub(super) fingerprint: Fingerprint,
    /// Shared by all passes, so that each notice is sent once.
    pub(super) notices: Arc<Notices>,
    /// Set for an incremental load.
    pub(super) tracker: Option<Arc<dyn LoadTracker>>,
    /// Whether the input is a database's snapshot, which another run replaces with a newer one.
    pub(super) is_snapshot: bool,
}

impl<'a> UploadInput<'a> {
    pub(super) fn new(
        sources: Vec<Box<dyn Source>>,
        target: &'a Target,
        options: &'a UploadOptions,
    ) -> Self {
        Self {
            fingerprint: Fingerprint::new(&sources, target, options),
            sources: sources.into(),
            target,
            options,
            notices: Arc::new(Notices::new(options.job.progress.clone())),
            tracker: None,
            is_snapshot: false,
        }
    }

    /// Returns the same input with other `options`, and with none of the notices of earlier passes.
    pub(super) fn with_options(&self, options: &'a UploadOptions) -> Self {
        Self {
            sources: self.sources.clone(),
            target: self.target,
            options,
            fingerprint: self.fingerprint.clone(),
            notices: Arc::new(Notices::new(options.job.progress.clone())),
            tracker: self.tracker.clone(),
            is_snapshot: self.is_snapshot,
        }
    }

    /// Returns the journal that saves this upload's session, if a later run needs to find it.
    pub(super) fn get_journal(&self) -> Option<&'a Journal> {
        let session = &self.options.session;
        let needs_journal = if self.tracker.is_some() {
            // The table's load records show what was committed.
            false
        } else if self.is_snapshot {
            // Only an append adds its rows twice if it is repeated.
            !session.mode.is_overwrite() && session.upsert.is_none()
        } else {
            self.is_rereadable()
        };
        let journal = self.options.job.journal.as_deref();
        journal.filter(|_| needs_journal)
    }

    /// Sends the notice that `create` has no effect.
    pub(super) fn report_existing_table(&self) {
        self.options.job.progress.send_notice(format!(
            "{} exists already, so its schema is used",
            self.target.table
        ));
    }

    /// Returns the input's stored size, or `None` if it includes a stream.
    pub(super) fn get_size_bytes(&self) -> Option<u64> {
        self.sources.iter().map(|source| source.size_bytes()).sum()
    }

    /// Reports whether the input can be read more than once.
    pub(super) fn is_rereadable(&self) -> bool {
        self.get_size_bytes().is_some()
    }

    pub(super) async fn infer_schema(
        &self,
        create: &CreateTableOptions,
        scope: InferenceScope,
    ) -> Result<InferredSchema> {
        let sources = self.sources.clone();
        let target = self.target.clone();
        let create = create.clone();
        let context = self.create_read_context(None);
        let inference = run_blocking(move || {
            infer_table_schema(&sources, &target, create.as_overrides(), &context, scope)
        });
        self.options.job.run_until_cancelled(inference).await
    }

    /// Infers the input's columns for an upload that evolves `table_schema`.
    pub(super) async fn infer_evolved_columns(
        &self,
        table_schema: &Schema,
        scope: InferenceScope,
    ) -> Result<InferredSchema> {
        let sources = self.sources.clone();
        let target = self.target.clone().resolve(table_schema)?;
        let destination = Destination::new(&target, table_schema)?;
        let types = self.options.schema_overrides.types.clone();
        let context = self.create_read_context(None);
        let inference = run_blocking(move || {
            infer_evolved_columns(&sources, &destination, &types, &context, scope)
        });
        self.options.job.run_until_cancelled(inference).await
    }

    /// `inferred` is set if the upload creates the table or changes its schema.
    pub(super) fn create_read_context(
        &self,
        inferred: Option<&InferredSchema>,
    ) -> Arc<ReadContext> {
        self.create_read_context_with_passthrough(inferred, None, false)
    }

    /// Like [`Self::create_read_context`], with [`ReadContext::unverified_passthrough`] and
    /// [`ReadContext::allow_partial_passthrough`].
    pub(super) fn create_read_context_with_passthrough(
        &self,
        inferred: Option<&InferredSchema>,
        unverified_passthrough: Option<Arc<AtomicBool>>,
        allow_partial_passthrough: bool,
    ) -> Arc<ReadContext> {
        let options = self.options;
        Arc::new(ReadContext {
            text_options: options.text.clone(),
            strict_schema: options.strict_schema,
            max_bad_records: options
                .max_bad_records
                .unwrap_or(0)
                .min(MAX_BAD_RECORD_LIMIT) as usize,
            // Only the server validates passed-through chunks, and it cannot discard single rows.
            allow_passthrough: options.encoding == BatchEncoding::Parquet
                && options.max_bad_records.is_none()
                && options.scan == ScanMode::Disabled,
            unverified_passthrough,
            allow_partial_passthrough,
            inference: inferred.map(|inferred| inferred.inference.clone()),
            is_sharded: options.shard().is_some(),
            needs_wider_type: false.into(),
            date_order: Default::default(),
            binary_encoding: Default::default(),
            notices: self.notices.clone(),
        })
    }

    /// Plans one pass, and restarts the progress. Matching `session_blocks` are not sent again.
    pub(super) fn start_pass(
        &self,
        destination: &Arc<Destination>,
        context: &Arc<ReadContext>,
        session_blocks: &[Block],
    ) -> Pipeline {
        let mut partition_columns = destination.schema.partition_columns.iter();
        let has_dynamic_partitions =
            partition_columns.any(|name| destination.target.get_fixed_value(name).is_none());
        let completed_blocks = session_blocks
            .iter()
            .filter(|block| block.sealed && block.source == self.fingerprint.combined_hash);
        self.notices.reset_truncated_values();
        let progress = self.options.job.progress.clone();
        progress.send(ProgressEvent::Started(
            ProgressUnit::Bytes,
            self.get_size_bytes(),
        ));
        Pipeline {
            sources: self.sources.clone(),
            destination: destination.clone(),
            context: context.clone(),
            plan: BlockPlan::new(
                &self.sources,
                self.options,
                has_dynamic_partitions,
                completed_blocks,
            ),
            progress,
        }
    }

    pub(super) fn create_bad_record_writer(&self) -> BadRecordWriter {
        let options = self.options;
        // With this extension, the corrected file can be uploaded with the same options.
        let extension = match options
            .format
            .or_else(|| Format::from_file_name(self.sources.first()?.path()?))
        {
            Some(format) if format.is_text() => format.extension(),
            Some(_) => "jsonl",
            None => "txt",
        };
        let path = options.bad_file.clone().or_else(|| {
            let journal = options.job.journal.as_ref()?;
            Some(journal.get_file_path(&format!("bad.{extension}")))
        });
        BadRecordWriter::new(
            options.max_bad_records,
            path,
            self.sources
                .iter()
                .any(|source| !source.partition_values().is_empty()),
            options.job.progress.clone(),
            options.render_message.clone(),
        )
    }
}
