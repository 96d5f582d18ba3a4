//! The control flow of an upload: resolve the schema, open or resume a session, and abort it on failure.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::FutureExt;
use tunnel_codec::mapping::{Destination, format_name_list};
use tunnel_formats::input::{InferenceScope, ReadContext, Source};
use tunnel_jobs::Job;
use tunnel_proto::v1::UploadState;
use tunnel_table::upsert::{declare_primary_key, resolve_upsert};
use tunnel_types::{BlockId, ErrorKind, Result, Schema, SchemaMode, SessionId, Target, bail};

use super::attempt::{Attempt, ReadPolicy};
use super::input::UploadInput;
use super::load_tracker::LoadTracker;
use super::options::{ScanMode, UploadOptions};
use super::result::UploadResult;
use super::resume::{
    EARLIER_COMMIT_NOTICE, find_resumable_upload, save_session, supersede_earlier_uploads,
};
use super::send::{scan_input, send_input};
use super::small::try_small_upload;
use crate::description::describe_table;
use crate::session::UploadSession;
use crate::transport::Transport;

const ABORT_TIMEOUT: Duration = Duration::from_secs(10);

/// Uploads `sources`, and commits the records of `tracker` with their rows.
pub(super) async fn upload_sources(
    transport: &Arc<Transport>,
    sources: Vec<Box<dyn Source>>,
    target: &Target,
    options: &UploadOptions,
    tracker: Option<Arc<dyn LoadTracker>>,
) -> Result<UploadResult> {
    let mut input = UploadInput::new(sources, target, options);
    input.tracker = tracker;
    upload_input(transport, input).await
}

pub(super) async fn upload_input(
    transport: &Arc<Transport>,
    input: UploadInput<'_>,
) -> Result<UploadResult> {
    validate_bad_file(&input.sources, input.options)?;
    let upload = Upload { transport, input };
    upload.execute_with_create_retry().await
}

/// Sends a notice that names the data files that a listing excluded, if there are any.
pub(super) fn report_skipped_files(skipped_files: &[String], options: &UploadOptions) {
    if !skipped_files.is_empty() {
        options.job.progress.send_notice(format!(
            "skipped {}, since names that start with _ or end in .tunnel-partial are not input; to upload such a file, pass its path",
            format_name_list(skipped_files)
        ));
    }
}

/// Fails if writing bad records would overwrite an input.
fn validate_bad_file(sources: &[Box<dyn Source>], options: &UploadOptions) -> Result<()> {
    let Some(Ok(bad_file)) = options.bad_file.as_deref().map(Path::canonicalize) else {
        return Ok(());
    };
    for source in sources {
        if let Some(Ok(path)) = source.local_path().map(Path::canonicalize)
            && path.starts_with(&bad_file)
        {
            bail!(
                Invalid,
                "{} is both an input and the bad file; choose another `bad_file`",
                source.name()
            );
        }
    }
    Ok(())
}

struct Upload<'a> {
    transport: &'a Arc<Transport>,
    input: UploadInput<'a>,
}

impl Upload<'_> {
    async fn execute_with_create_retry(&self) -> Result<UploadResult> {
        match self.execute().boxed().await {
            // A concurrent upload created the table first, so append, as if this one had started later.
            Err(error)
                if error.kind() == ErrorKind::AlreadyExists && self.input.is_rereadable() =>
            {
                self.execute().boxed().await
            }
            result => result,
        }
    }

    async fn execute(&self) -> Result<UploadResult> {
        let input = &self.input;
        let options = input.options;
        let progress = &options.job.progress;
        if options.scan == ScanMode::BeforeUpload && !input.is_rereadable() {
            bail!(
                Invalid,
                "a stream cannot be scanned first and then read again; omit `scan`, since a failed upload commits nothing"
            );
        }
        if let Some(result) = try_small_upload(self.transport, input).boxed().await? {
            return Ok(result);
        }
        let resumed = options
            .job
            .run_until_cancelled(find_resumable_upload(self.transport, input))
            .await?;
        let mut read_policy = resumed
            .as_ref()
            .map_or_else(|| ReadPolicy::new(input), |resumed| resumed.read_policy);
        let mut resumed_session = resumed.map(|resumed| resumed.session);
        if let Some(session) = &resumed_session
            && session.initial_status().state() == UploadState::Committed
        {
            progress.send_notice(EARLIER_COMMIT_NOTICE);
            return Ok(self.describe_earlier_commit(session));
        }
        if resumed_session.is_none() {
            options
                .job
                .run_until_cancelled(self.validate_table_version())
                .await?;
        }
        let mut existing_schema = self.find_existing_schema(resumed_session.as_ref()).await?;
        if existing_schema.is_some()
            && options.create.is_some()
            && options.session.schema_mode == SchemaMode::Keep
        {
            input.report_existing_table();
        }

        loop {
            let attempt = Attempt::new(input, existing_schema.as_ref(), read_policy).await?;
            match self.run_attempt(&attempt, resumed_session.take()).await {
                Ok(Some(result)) => return Ok(attempt.report_schema(input, result)),
                Ok(None) => existing_schema = self.find_existing_schema(None).await?,
                Err(error)
                    if error.kind() == ErrorKind::BadData
                        && attempt.context.needs_wider_type.load(Relaxed)
                        && read_policy.inference_scope == InferenceScope::Sample
                        && input.is_rereadable() =>
                {
                    progress.send_notice(
                        "later rows need wider types than the sample did, so the types are chosen again from the whole input",
                    );
                    read_policy.inference_scope = InferenceScope::WholeInput;
                }
                Err(error) if attempt.may_have_sent_invalid_chunks(&error) => {
                    progress.send_notice(
                        "the upload failed while it sent Parquet row groups unverified, so it starts again and verifies them first",
                    );
                    read_policy.defers_verification = false;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Fails before any row is sent if the table is past `if_version`. The commit checks it again.
    async fn validate_table_version(&self) -> Result<()> {
        let options = self.input.options;
        // Only the commit can tell whether a labelled upload is a duplicate, which is a success.
        let if_version = options.commit.if_version.as_ref();
        let expected_version = if_version.map(|expected| expected.version);
        let Some(expected_version) = expected_version.filter(|_| options.session.label.is_none())
        else {
            return Ok(());
        };
        let table = &self.input.target.table;
        let version = match describe_table(self.transport, &table.clone().into()).await {
            // A caller that may write a table need not be allowed to describe it.
            Err(error) if matches!(error.kind(), ErrorKind::Denied | ErrorKind::NotFound) => {
                return Ok(());
            }
            result => result?.version,
        };
        if version > expected_version {
            bail!(
                Conflict,
                "{table} is at version {version}, but `if_version` is {expected_version}, so nothing was sent; read the table again, and repeat the change"
            );
        }
        Ok(())
    }

    fn describe_earlier_commit(&self, session: &UploadSession) -> UploadResult {
        let status = session.initial_status();
        UploadResult {
            session: Some(session.id()),
            committed: status.committed,
            file_count: self.input.sources.len(),
            row_count: status.committed.map_or(0, |committed| committed.rows),
            blocks: status
                .blocks
                .iter()
                .map(|block| BlockId(block.block))
                .collect(),
            resumed_block_count: status.blocks.len(),
            ..UploadResult::default()
        }
    }

    /// Returns the table's schema if it exists. It is only looked up if it is needed before a session is open.
    async fn find_existing_schema(
        &self,
        resumed_session: Option<&UploadSession>,
    ) -> Result<Option<Schema>> {
        let options = self.input.options;
        let keeps_schema = options.session.schema_mode == SchemaMode::Keep;
        match resumed_session {
            Some(session) if session.initial_status().creates_table => return Ok(None),
            Some(session) if keeps_schema => return Ok(Some(session.schema().clone())),
            None if keeps_schema && options.create.is_none() && options.scan != ScanMode::Only => {
                return Ok(None);
            }
            Some(_) | None => {}
        }
        match describe_table(self.transport, &self.input.target.table.clone().into()).await {
            Err(error) if error.kind() == ErrorKind::NotFound && options.create.is_some() => {
                Ok(None)
            }
            result => Ok(Some(result?.schema)),
        }
    }

    /// Returns `None`, with no input consumed, if the attempt is based on an outdated schema.
    async fn run_attempt(
        &self,
        attempt: &Attempt,
        resumed_session: Option<UploadSession>,
    ) -> Result<Option<UploadResult>> {
        let input = &self.input;
        if input.options.scan == ScanMode::Only
            && let Some(schema) = &attempt.schema
        {
            let destination = self.build_scan_destination(attempt, schema.clone()).await?;
            return scan_input(input, &destination, &attempt.context)
                .await
                .map(Some);
        }
        match input.options.worker {
            Some(worker) => self
                .send_as_worker(worker.session, &attempt.context)
                .await
                .map(Some),
            None => self.send_as_owner(attempt, resumed_session).await,
        }
    }

    /// Returns the destination that a session of `attempt`, which leaves `schema`, would have.
    async fn build_scan_destination(
        &self,
        attempt: &Attempt,
        mut schema: Schema,
    ) -> Result<Arc<Destination>> {
        let session_options = &self.input.options.session;
        let upsert = session_options.upsert.as_ref();
        let target = self.input.target.clone().resolve(&schema)?;
        let primary_key = match (&attempt.existing_schema, upsert) {
            (Some(_), _) => {
                let table = target.table.clone().into();
                describe_table(self.transport, &table).await?.primary_key
            }
            (None, Some(upsert)) if !upsert.key.is_empty() => Some(declare_primary_key(
                &mut schema,
                &upsert.key,
                upsert.order_by.as_deref(),
            )?),
            (None, _) => None,
        };
        let mode = session_options.mode;
        let spec = resolve_upsert(upsert, primary_key.as_ref(), &schema, &target, mode)?;
        Destination::with_upsert(&target, &schema, spec.as_ref())
    }

    /// Writes to another process's session, which is never aborted from here.
    async fn send_as_worker(
        &self,
        session_id: SessionId,
        context: &Arc<ReadContext>,
    ) -> Result<UploadResult> {
        let target = self.input.target;
        let session = UploadSession::attach(self.transport, session_id).await?;
        if target.table != session.target().table
            || target.clone().resolve(session.schema())? != *session.target()
        {
            bail!(
                Invalid,
                "session {session_id} writes to {}, not to {target}; name the session's own target",
                session.target()
            );
        }
        if self.input.options.session.upsert.is_some() && session.upsert().is_none() {
            bail!(
                Invalid,
                "session {session_id} is not an upsert; create the session with `key`, or upload to it"
            );
        }
        send_input(&self.input, &session, context).await
    }

    /// Writes to this upload's own session, and aborts it after a failure that cannot be resumed.
    async fn send_as_owner(
        &self,
        attempt: &Attempt,
        resumed_session: Option<UploadSession>,
    ) -> Result<Option<UploadResult>> {
        let input = &self.input;
        let journal = input.get_journal();
        let session = match resumed_session {
            Some(session) => session,
            None => {
                let options = attempt.build_session_options(&input.options.session);
                let session = UploadSession::create(self.transport, input.target, &options).await?;
                if attempt.is_outdated_by(&session) {
                    session.abort().await?;
                    if self.find_existing_schema(None).await? != attempt.existing_schema {
                        return Ok(None);
                    }
                    bail!(
                        Conflict,
                        "the columns of {} changed at the start of the upload; nothing was sent. Upload again",
                        input.target.table
                    );
                }
                if let Some(journal) = journal {
                    save_session(
                        journal,
                        session.id(),
                        &input.fingerprint,
                        attempt.read_policy,
                    )?;
                }
                session
            }
        };
        // If another process created the table after the lookup, the inferred types do not apply.
        let context = if attempt.only_creates_table() && !session.initial_status().creates_table {
            let unverified_passthrough = attempt.context.unverified_passthrough.clone();
            &input.create_read_context_with_passthrough(
                None,
                unverified_passthrough,
                attempt.read_policy.allow_partial_passthrough,
            )
        } else {
            &attempt.context
        };
        let result = send_input(input, &session, context).boxed().await;
        match &result {
            Ok(_) => {
                if let Some(journal) = journal {
                    supersede_earlier_uploads(journal, &input.fingerprint);
                }
            }
            Err(error) => {
                let can_resume =
                    journal.is_some() && input.is_rereadable() && Job::can_resume_after(error);
                if error.kind() != ErrorKind::OutcomeUnknown && !can_resume {
                    // Best effort: a session that stays open expires.
                    let _ = tokio::time::timeout(ABORT_TIMEOUT, session.abort()).await;
                }
            }
        }
        result.map(Some)
    }
}
