//! The options of an upload, and their validation.

use std::path::PathBuf;
use std::time::Duration;

use tunnel_codec::BatchEncoding;
use tunnel_formats::{Format, TextOptions};
use tunnel_jobs::{Job, MessageRenderer};
use tunnel_types::{Result, SchemaMode, Shard, bail};

use super::bad_records::validate_bad_file_options;
use super::changed_file_policy::ChangedFilePolicy;
use super::create::CreateTableOptions;
use super::cursor_options::CursorOptions;
use super::worker::{WorkerAssignment, WorkerOptions};
use crate::session::{CommitOptions, SessionOptions};

/// Whether an upload validates its input in a separate pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ScanMode {
    /// Validates the input as it is sent. A failed upload still commits nothing.
    #[default]
    Disabled,
    /// Validates the whole input, and then reads it again to send it.
    BeforeUpload,
    /// Validates the input, and sends nothing.
    Only,
}

/// What an upload reads, which decides the options that apply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum InputKind {
    Paths,
    Database,
    /// Batches, a command's output, or a custom source.
    Source,
}

/// Options for [`Client::upload`](crate::Client::upload) and [`Client::upload_batches`](crate::Client::upload_batches).
#[derive(Clone)]
pub struct UploadOptions {
    /// The input format. Defaults to the one that each file's name implies.
    pub format: Option<Format>,
    /// Delimiters, quoting and value formats for text input. Those left unset are detected.
    pub text: TextOptions,
    /// If `false`, missing fields are NULL and extra fields are dropped and named in the result.
    /// Defaults to `true`.
    pub strict_schema: bool,
    /// Discards up to this many bad records. By default, the first one fails the upload.
    ///
    /// Setting it is the parameter `discard_bad_records`, and requires `bad_file` or a journal in `job`.
    pub max_bad_records: Option<u64>,
    /// The file that receives discarded records. Defaults to one among the journal's files. For an
    /// input with `k=v` directories, it is created as a directory with the same layout.
    pub bad_file: Option<PathBuf>,
    /// Rewrites parameter names in the caller's syntax before a reason is written beside `bad_file`.
    pub render_message: Option<MessageRenderer>,
    /// Creates the table from the input if it does not exist.
    pub create: Option<CreateTableOptions>,
    /// Overrides what is inferred if `session.schema_mode` changes an existing table's schema.
    pub schema_overrides: CreateTableOptions,
    /// Loads only the rows of a database that are past the mark that an earlier upload committed.
    pub cursor: Option<CursorOptions>,
    /// Loads only the files that no earlier upload with this option has loaded into the table.
    pub new_files: bool,
    /// What `new_files` does with a loaded file whose content has changed.
    pub changed_files: ChangedFilePolicy,
    /// With `new_files`, leaves a file that was modified within this time to a later run.
    pub min_age: Option<Duration>,
    /// The column that stores the name of each row's file.
    pub source_column: Option<String>,
    /// The options of the session that the upload opens.
    pub session: SessionOptions,
    /// The options of the commit.
    pub commit: CommitOptions,
    /// Writes to an existing session, and commits nothing. The parameter `session`.
    pub worker: Option<WorkerOptions>,
    /// Whether to validate the input in a separate pass.
    pub scan: ScanMode,
    /// How rows are encoded on the wire. The parameter `compress`.
    pub encoding: BatchEncoding,
    /// The input bytes in each block. Defaults to a share of the input's size. The parameter `block_size`.
    pub block_bytes: Option<u64>,
    /// Progress reporting, cancellation, and the journal that makes the upload resumable.
    pub job: Job,
}

impl Default for UploadOptions {
    fn default() -> Self {
        Self {
            format: None,
            text: TextOptions::default(),
            strict_schema: true,
            max_bad_records: None,
            bad_file: None,
            render_message: None,
            create: None,
            schema_overrides: CreateTableOptions::default(),
            cursor: None,
            new_files: false,
            changed_files: ChangedFilePolicy::default(),
            min_age: None,
            source_column: None,
            session: SessionOptions::default(),
            commit: CommitOptions::default(),
            worker: None,
            scan: ScanMode::default(),
            encoding: BatchEncoding::default(),
            block_bytes: None,
            job: Job::default(),
        }
    }
}

impl UploadOptions {
    /// The value of `max_bad_records` that the command line and Python use if none is given.
    pub const DEFAULT_MAX_BAD_RECORDS: u64 = 1000;

    /// Checks every option but `job`, with no I/O. Each upload calls it.
    ///
    /// # Errors
    ///
    /// `Invalid` if:
    /// - [`text`](TextOptions::validate) or [`session`](SessionOptions::validate) is invalid;
    /// - `block_bytes` is 0;
    /// - `bad_file` is set without `max_bad_records`;
    /// - `cursor` or `new_files` is combined with an overwrite, a label or `worker`;
    /// - `worker` is combined with `create`, an overwrite, a schema change, a label, `allow_empty`,
    ///   `if_version` or an option of an upsert.
    pub fn validate(&self) -> Result<()> {
        self.text.validate()?;
        self.session.validate_for_upload(self.create.is_some())?;
        if self.block_bytes == Some(0) {
            bail!(Invalid, "`block_size` is 0; expected a positive size");
        }
        validate_bad_file_options(self.bad_file.as_deref(), self.max_bad_records)?;
        self.validate_incremental_load()?;
        if self.worker.is_some() {
            let owner_parameters = [
                (
                    "create",
                    self.create.is_some() || self.session.create.is_some(),
                ),
                ("overwrite", self.session.mode.is_overwrite()),
                (
                    "evolve_schema",
                    self.session.schema_mode == SchemaMode::Evolve,
                ),
                (
                    "overwrite_schema",
                    self.session.schema_mode == SchemaMode::Overwrite,
                ),
                ("label", self.session.label.is_some()),
                ("allow_empty", self.commit.allow_empty),
                ("if_version", self.commit.if_version.is_some()),
                ("load_update", self.commit.load_update.is_some()),
            ];
            let upsert = self.session.upsert.as_ref();
            let set_parameter = owner_parameters
                .into_iter()
                .find_map(|(name, is_set)| is_set.then_some(name))
                .or_else(|| upsert?.find_set_parameter());
            if let Some(name) = set_parameter {
                bail!(
                    Invalid,
                    "`session` cannot be combined with `{name}`, which belongs to the process that creates or commits the session"
                );
            }
        }
        Ok(())
    }

    /// Checks the options as [`Self::validate`] does, and also the rule that depends on `job`.
    ///
    /// # Errors
    ///
    /// Those of [`Self::validate`], and `Invalid` if `max_bad_records` is set with neither a
    /// `bad_file` nor a journal to store the records in.
    pub fn validate_with_job(&self) -> Result<()> {
        self.validate()?;
        if self.max_bad_records.is_some() && self.bad_file.is_none() && self.job.journal.is_none() {
            bail!(
                Invalid,
                "`discard_bad_records` requires `bad_file`, so that no record is lost; pass both, or neither"
            );
        }
        Ok(())
    }

    fn validate_incremental_load(&self) -> Result<()> {
        let has_file_policy =
            self.changed_files != ChangedFilePolicy::default() || self.min_age.is_some();
        if has_file_policy && !self.new_files {
            bail!(Invalid, "`changed_files` and `min_age` require `new_files`");
        }
        let parameter = match &self.cursor {
            Some(cursor) => {
                cursor.validate()?;
                "cursor"
            }
            None if self.new_files => "new_files",
            None => return Ok(()),
        };
        if self.session.mode.is_overwrite() || self.session.schema_mode == SchemaMode::Overwrite {
            bail!(
                Invalid,
                "`overwrite` cannot be combined with `{parameter}`, since the new rows would replace those of earlier runs; pass only one"
            );
        }
        if self.commit.load_update.is_some() {
            bail!(
                Invalid,
                "`load_update` cannot be combined with `{parameter}`, since a commit updates one load record; pass only one"
            );
        }
        if self.session.label.is_some() {
            bail!(
                Invalid,
                "`label` cannot be combined with `{parameter}`, which already makes a repeated run safe; omit `label`"
            );
        }
        if self.worker.is_some() {
            bail!(
                Invalid,
                "`session` cannot be combined with `{parameter}`, since the process that reads the input must also commit it; pass only one"
            );
        }
        Ok(())
    }

    /// Rejects the options that have no meaning for an input of `kind`.
    pub(crate) fn validate_for_input(&self, kind: InputKind) -> Result<()> {
        if self.cursor.is_some() && kind != InputKind::Database {
            bail!(
                Invalid,
                "`cursor` applies only to a database URL; omit it, or use `new_files` for files"
            );
        }
        if self.new_files && kind != InputKind::Paths {
            bail!(
                Invalid,
                "`new_files` applies only to files; omit it, or use `cursor` for a database"
            );
        }
        if self.source_column.is_some() && kind != InputKind::Paths {
            bail!(Invalid, "`source_column` applies only to files; omit it");
        }
        if kind != InputKind::Database {
            return Ok(());
        }
        let file_parameters = [
            ("format", self.format.is_some()),
            ("dialect", self.text.dialect.is_some()),
            ("names", !self.text.names.is_empty()),
        ];
        if let Some((name, _)) = file_parameters.iter().find(|(_, is_set)| *is_set) {
            bail!(
                Invalid,
                "`{name}` applies only to files, not to a database; omit it"
            );
        }
        if self.shard().is_some() {
            bail!(
                Invalid,
                "`shard` cannot be used with a database, since each worker would read another snapshot; omit it, or give each worker its own `query` and `block_id`"
            );
        }
        if self.scan == ScanMode::BeforeUpload {
            bail!(
                Invalid,
                "a database cannot be scanned first and then read again; omit `scan`, since a failed upload commits nothing"
            );
        }
        Ok(())
    }

    pub(super) fn assignment(&self) -> Option<WorkerAssignment> {
        self.worker.map(|worker| worker.assignment)
    }

    pub(super) fn shard(&self) -> Option<Shard> {
        match self.assignment()? {
            WorkerAssignment::Shard(shard) => Some(shard),
            WorkerAssignment::Block { .. } => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use tunnel_types::{ErrorKind, SessionId, WriteMode};

    use super::*;

    #[track_caller]
    fn assert_rejected(
        base: &UploadOptions,
        parameter: &str,
        modify: impl FnOnce(&mut UploadOptions),
    ) {
        base.validate_with_job().unwrap();
        let mut options = base.clone();
        modify(&mut options);
        let error = options.validate_with_job().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert!(error.message().contains(parameter), "{error}");
    }

    #[test]
    fn invalid_options_are_rejected_by_name() {
        let base = UploadOptions::default();
        assert_rejected(&base, "`label`", |options| {
            options.session.label = Some(String::new())
        });
        assert_rejected(&base, "`block_size`", |options| {
            options.block_bytes = Some(0)
        });
        assert_rejected(&base, "charset", |options| {
            options.text.charset = Some("unknown".into())
        });
    }

    #[test]
    fn incremental_load_cannot_overwrite() {
        let with_cursor = UploadOptions {
            cursor: Some(CursorOptions::new("id")),
            ..UploadOptions::default()
        };
        let with_new_files = UploadOptions {
            new_files: true,
            ..UploadOptions::default()
        };
        for base in [with_cursor, with_new_files] {
            assert_rejected(&base, "`overwrite`", |options| {
                options.session.mode = WriteMode::OverwriteDynamic
            });
            assert!(base.validate_for_input(InputKind::Source).is_err());
        }
    }

    #[test]
    fn store_requires_create() {
        let mut base = UploadOptions {
            create: Some(CreateTableOptions::default()),
            ..UploadOptions::default()
        };
        base.session.store = Some("cold".into());
        assert_rejected(&base, "`in_store`", |options| options.create = None);
    }

    #[test]
    fn discarded_records_need_a_destination() {
        let base = UploadOptions {
            max_bad_records: Some(5),
            bad_file: Some("bad.csv".into()),
            ..UploadOptions::default()
        };
        assert_rejected(&base, "requires `bad_file`", |options| {
            options.bad_file = None
        });
        assert_rejected(&base, "requires `discard_bad_records`", |options| {
            options.max_bad_records = None
        });
    }

    #[test]
    fn worker_cannot_set_the_options_of_the_session_owner() {
        let base = UploadOptions {
            worker: Some(WorkerOptions {
                session: SessionId(1),
                assignment: WorkerAssignment::Shard(Shard::new(0, 2).unwrap()),
            }),
            ..UploadOptions::default()
        };
        assert_rejected(&base, "`create`", |options| {
            options.create = Some(Default::default())
        });
        assert_rejected(&base, "`label`", |options| {
            options.session.label = Some("job-1".into())
        });
        assert_rejected(&base, "`allow_empty`", |options| {
            options.commit.allow_empty = true
        });
        assert_rejected(&base, "`if_version`", |options| {
            options.commit.if_version = Some(1.into())
        });
        for mode in [
            WriteMode::Overwrite,
            WriteMode::OverwriteDynamic,
            WriteMode::OverwriteAll,
        ] {
            assert_rejected(&base, "`overwrite`", |options| options.session.mode = mode);
        }
    }
}
