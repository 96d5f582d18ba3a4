//! Compacts the files that a table had at the start, in batches of one commit each.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;
use tunnel_runtime::MemoryPool;
use tunnel_types::{PartitionValues, Result, Target, bail};

use super::compacted_file::CompactedFile;
use super::policy::{FileAction, FileGroup, has_many_deleted_rows, plan_groups};
use super::replacement::{RebasedFile, rebase_files};
use super::residue::find_files_with_residue;
use super::tiers::{build_transient_filter, plan_tiered_groups};
use crate::catalog::{Catalog, Table};
use crate::delta::actions::Add;
use crate::delta::protocol::ChangeKind;
use crate::delta::snapshot::Snapshot;
use crate::operation::Operation;
use crate::rebase::Rebaser;
use crate::rewrite::{
    Conversion, FileRewriter, FileSchema, MAX_CONCURRENT_FILES, SmallRowGroups, format_name_prefix,
};
use crate::row_removal::RowRemover;
use crate::transaction::{CommitResult, Transaction};
use crate::writer_guard::FileValidity;

/// A batch ends at this many live bytes, which bounds the work that an interruption loses,
const MAX_BATCH_BYTES: u64 = 2 << 30;
/// or at this many files, which bounds its log entry.
const MAX_BATCH_FILES: usize = 10_000;
/// An automatic compaction's batches are this many times smaller, since a shutdown cancels it.
const AUTOMATIC_BATCH_DIVISOR: usize = 10;
/// After this many consecutive batches that commit nothing, other commits wait for each group.
const MAX_UNPAUSED_FAILURES: u32 = 3;
/// After this many, the compaction ends.
const MAX_FAILURES: u32 = 12;

/// Which files a compaction rewrites, besides small ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OptimizeMode {
    /// Those with enough deleted rows to slow a download.
    Compact,
    /// All that store a deleted value: in a row, a dropped column or a dictionary.
    Purge,
    /// Those that are mostly deleted. It merges small files only if they are many and of similar
    /// size, so it can run continuously, and it stops instead of pausing other writers. It skips
    /// an attached table, and one that sets `delta.autoOptimize.autoCompact` to false.
    Automatic {
        /// The minimum number of files that are merged into one.
        min_file_count: usize,
    },
}

impl OptimizeMode {
    fn is_automatic(self) -> bool {
        matches!(self, Self::Automatic { .. })
    }
}

/// The result of [`optimize_table`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OptimizeResult {
    /// The last version that was committed or, if there is none, read.
    pub version: u64,
    /// The number of files that left the table.
    pub removed_file_count: u64,
    /// The number of files that replace them.
    pub added_file_count: u64,
    /// The number of deleted rows that the removed files stored.
    pub purged_row_count: u64,
    /// The number of files that stay as they are, because other writers kept replacing them.
    pub skipped_file_count: u64,
}

/// Compacts the files that the partitions of `target` have now, with any number of commits.
///
/// # Errors
///
/// Returns `NotFound` if there is no such table, `Conflict` if other writers prevent a purge, or an
/// error of [`Snapshot::check_writable`], of reading or writing a file, or of
/// [`Transaction::commit`]. Earlier commits stay.
pub async fn optimize_table(
    catalog: &Catalog,
    target: &Target,
    mode: OptimizeMode,
    memory_pool: &MemoryPool,
    user: &str,
) -> Result<OptimizeResult> {
    let (job, table) = OptimizeJob::open(catalog, target, mode, memory_pool, user).await?;
    job.run(table).await
}

/// A position in the scan order, which a file passes on to its replacements: its partition and its
/// name prefix.
type Position = (PartitionValues, String);

fn get_position(partition: &PartitionValues, file: &Add) -> Position {
    (partition.clone(), format_name_prefix(file))
}

pub(super) struct OptimizeJob<'a> {
    rebaser: Rebaser<'a>,
    target: &'a Target,
    mode: OptimizeMode,
    memory_pool: &'a MemoryPool,
    user: &'a str,
    /// The positions of the initial files, each with whether the job has rewritten it. The job ends
    /// beside any writer, since it touches no other position, and rewrites one again only to merge it.
    positions: HashMap<Position, bool>,
    /// Files of different directories can share a position.
    initial_paths: HashSet<String>,
    residue_paths: HashSet<String>,
    result: OptimizeResult,
}

impl<'a> OptimizeJob<'a> {
    /// Returns the job and the current table.
    pub(super) async fn open(
        catalog: &'a Catalog,
        target: &'a Target,
        mode: OptimizeMode,
        memory_pool: &'a MemoryPool,
        user: &'a str,
    ) -> Result<(Self, Table)> {
        let (rebaser, table) = Rebaser::open(catalog, &target.table, ChangeKind::KeepsRows).await?;
        let job = Self {
            rebaser,
            target,
            mode,
            memory_pool,
            user,
            positions: HashMap::new(),
            initial_paths: HashSet::new(),
            residue_paths: HashSet::new(),
            result: OptimizeResult::default(),
        };
        Ok((job, table))
    }

    pub(super) async fn run(mut self, table: Table) -> Result<OptimizeResult> {
        let result = self.run_batches(table).await;
        self.rebaser.finish_commit().await;
        result.map(|()| self.result)
    }

    async fn run_batches(&mut self, table: Table) -> Result<()> {
        let mut table = self.record_initial_files(table).await?;
        let mut failure_count = 0;
        let (max_failure_count, batch_divisor) = match self.mode {
            OptimizeMode::Automatic { .. } => (MAX_UNPAUSED_FAILURES, AUTOMATIC_BATCH_DIVISOR),
            OptimizeMode::Compact | OptimizeMode::Purge => (MAX_FAILURES, 1),
        };
        loop {
            let mut groups = self.select_groups(&table)?;
            if groups.is_empty() || failure_count == max_failure_count {
                return self.finish(&table.snapshot, &groups);
            }
            table.snapshot.check_rewritable()?;
            if failure_count < MAX_UNPAUSED_FAILURES {
                self.rebaser.lock.release();
                truncate_to_batch(&mut groups, batch_divisor);
            } else {
                groups.truncate(1);
            }
            let started_at = Instant::now();
            let is_committed = match self.write_groups(&table, groups).await {
                Ok(files) => self.commit_files(&table.snapshot, &files).await?,
                Err(error) => {
                    self.rebaser.check_read_error(&table, error).await?;
                    false
                }
            };
            if is_committed {
                failure_count = 0;
                self.rebaser.finish_commit().await;
            } else {
                failure_count += 1;
            }
            if failure_count >= MAX_UNPAUSED_FAILURES && !self.mode.is_automatic() {
                self.rebaser
                    .pause_other_commits(started_at.elapsed())
                    .await?;
            }
            (table, _) = self.rebaser.load_table().await?;
        }
    }

    /// Returns the table whose files were recorded: `table`, unless a vacuum deleted one of them.
    async fn record_initial_files(&mut self, mut table: Table) -> Result<Table> {
        while self.mode == OptimizeMode::Purge {
            let target = self.target.clone().resolve(table.snapshot.schema())?;
            match find_files_with_residue(&table, target, self.memory_pool).await {
                Ok(paths) => {
                    self.residue_paths = paths;
                    break;
                }
                Err(error) => self.rebaser.check_read_error(&table, error).await?,
            }
            (table, _) = self.rebaser.load_table().await?;
            self.rebaser.lock.release();
        }
        for file in self.select_files(&table.snapshot)? {
            let partition = table.snapshot.parse_partition(&file)?;
            self.positions
                .insert(get_position(&partition, &file), false);
            self.initial_paths.insert(file.path.clone());
        }
        Ok(table)
    }

    fn select_files(&self, snapshot: &Snapshot) -> Result<Vec<Arc<Add>>> {
        snapshot.select_files(&self.target.clone().resolve(snapshot.schema())?)
    }

    fn select_groups(&self, table: &Table) -> Result<Vec<FileGroup>> {
        let snapshot = &*table.snapshot;
        let files = self.select_files(snapshot)?;
        if let OptimizeMode::Automatic { min_file_count } = self.mode {
            if table.log.location().is_attached() || snapshot.get_auto_compact() == Some(false) {
                return Ok(Vec::new());
            }
            let is_eligible = |partition: &PartitionValues, file: &Add| {
                self.positions.contains_key(&get_position(partition, file))
            };
            let now_millis = table.log.environment().now_millis();
            return plan_tiered_groups(snapshot, &files, is_eligible, min_file_count, now_millis);
        }
        plan_groups(snapshot, &files, |partition, file| {
            let Some(&is_rewritten) = self.positions.get(&get_position(partition, file)) else {
                return FileAction::Keep;
            };
            let has_deleted_values = if self.mode == OptimizeMode::Purge {
                file.deletion_vector.is_some() || self.residue_paths.contains(&file.path)
            } else {
                has_many_deleted_rows(file)
            };
            let is_pending = !is_rewritten || self.initial_paths.contains(&file.path);
            FileAction::for_file(file, has_deleted_values && is_pending)
        })
    }

    fn finish(&mut self, snapshot: &Snapshot, remaining_groups: &[FileGroup]) -> Result<()> {
        let file_counts = remaining_groups.iter().map(|group| group.files.len());
        self.result.skipped_file_count = file_counts.sum::<usize>() as u64;
        if self.result.removed_file_count == 0 {
            self.result.version = snapshot.version();
        }
        if self.mode == OptimizeMode::Purge && !remaining_groups.is_empty() {
            bail!(
                Conflict,
                "the purge of {} is incomplete, since other writers kept replacing {} of its files; run it again, or pause those writers",
                self.target,
                self.result.skipped_file_count
            );
        }
        Ok(())
    }

    async fn write_groups(
        &self,
        table: &Table,
        groups: Vec<FileGroup>,
    ) -> Result<Vec<CompactedFile>> {
        let schema = FileSchema::from(&*table.snapshot);
        let conversion = Conversion::by_name(schema.clone(), schema);
        let target = self.target.table.clone().into();
        let rewriter = FileRewriter::new(
            &table.log,
            &target,
            self.memory_pool,
            &conversion,
            SmallRowGroups::Merge,
        )?;
        stream::iter(groups)
            .map(|group| CompactedFile::write(&table.log, &rewriter, group))
            .buffered(MAX_CONCURRENT_FILES)
            .try_collect()
            .await
    }

    /// Commits those of `files`, which were read from `read_snapshot`, that still apply. Returns
    /// whether there was one. A vacuum deletes the others.
    async fn commit_files(
        &mut self,
        read_snapshot: &Snapshot,
        files: &[CompactedFile],
    ) -> Result<bool> {
        let mut remover = RowRemover::new(&self.target.table, self.memory_pool);
        loop {
            let (table, validity) = self.rebaser.load_table().await?;
            if validity == FileValidity::Revoked
                || FileSchema::from(&*table.snapshot) != FileSchema::from(read_snapshot)
            {
                return Ok(false);
            }
            let rebased_files = match rebase_files(read_snapshot, &table, files, &mut remover).await
            {
                Ok(rebased_files) if rebased_files.is_empty() => return Ok(false),
                Ok(rebased_files) => rebased_files,
                Err(error) => {
                    self.rebaser.check_read_error(&table, error).await?;
                    continue;
                }
            };
            let now_millis = table.log.environment().now_millis();
            let is_short_lived = build_transient_filter(&table.snapshot, now_millis);
            let is_automatic = self.mode.is_automatic();
            let is_transient = |file: &Add| is_automatic && is_short_lived(file);
            let lock = &mut self.rebaser.lock;
            let mut transaction = Transaction::begin(lock, table, Operation::Optimize, self.user);
            for file in &rebased_files {
                let replacement = file.added_file.clone();
                transaction.rearrange_files(&file.removed_files, replacement, is_transient);
            }
            if let CommitResult::Committed { version } = transaction.commit().await? {
                self.record_commit(version, &rebased_files);
                return Ok(true);
            }
        }
    }

    fn record_commit(&mut self, version: u64, files: &[RebasedFile]) {
        self.result.version = version;
        for file in files {
            self.result.removed_file_count += file.removed_files.len() as u64;
            self.result.added_file_count += u64::from(file.added_file.is_some());
            for source in file.compacted.source_files() {
                self.result.purged_row_count += source.get_deleted_row_count();
                let position = get_position(&file.compacted.partition, source);
                self.positions.insert(position, true);
            }
        }
    }
}

fn truncate_to_batch(groups: &mut Vec<FileGroup>, divisor: usize) {
    let mut size_bytes = 0;
    let mut file_count = 0;
    groups.retain(|group| {
        let has_capacity =
            size_bytes < MAX_BATCH_BYTES / divisor as u64 && file_count < MAX_BATCH_FILES / divisor;
        size_bytes += group.live_bytes;
        file_count += group.files.len();
        has_capacity
    });
}
