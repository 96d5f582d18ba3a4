//! The files of a scan, and the matching rows of each.

use std::ops::Range;
use std::sync::Arc;

use futures::{Stream, StreamExt, stream};
use roaring::RoaringTreemap;
use tunnel_codec::Layout;
use tunnel_predicate::{BoundPredicate, ColumnBounds};
use tunnel_runtime::MemoryPool;
use tunnel_types::{Column, Result, Schema, Target, bail, format_name};

use super::column_bounds::read_file_bounds;
use super::file::{OpenFile, ScanContext, ScanFile};
use super::filter::ScanFilter;
use super::matches::{FileMatch, FilterResources, MatchingRows, RowGroupMatch, RowMatcher};
use super::row_offsets::{FileRange, RowOffsets};
use super::slice::{RowGroupSlice, trim_slices};
use crate::PhysicalSchema;
use crate::concurrency::run_concurrently;
use crate::data_file::reader::DataFileReader;
use crate::delta::actions::Add;
use crate::delta::log::Log;
use crate::delta::snapshot::Snapshot;

/// The number of files whose footers are read ahead of the consumer.
const READ_AHEAD_FILE_COUNT: usize = 8;
/// The stored size of a read batch. Batching lets small row groups be read concurrently.
const READ_AHEAD_BYTES: u64 = 4 << 20;

/// The files of a scan, in the order that defines its row numbers.
///
/// A plan applies deletion vectors and column mapping, and reads each file as the current schema:
/// a column or a nested field that a file lacks is NULL, and a narrower type is cast.
pub struct ScanPlan {
    context: Arc<ScanContext>,
    target: Target,
    files: Vec<ScanFile>,
    /// One for each file, if the plan has a predicate.
    matches: Option<Vec<FileMatch>>,
}

impl ScanPlan {
    /// Plans a scan of the partitions of `target`, which must be resolved. Does no I/O.
    ///
    /// # Errors
    ///
    /// Returns an error of [`Snapshot::check_readable`] or [`Snapshot::select_files`].
    pub fn new(log: Arc<Log>, snapshot: &Snapshot, target: Target) -> Result<Self> {
        snapshot.check_readable()?;
        let files = snapshot.select_files(&target)?;
        let files = files.into_iter().map(ScanFile::from).collect();
        Ok(Self::from_snapshot_files(log, snapshot, target, files))
    }

    /// Plans a scan of `files` in the given order, with the schema and the column mapping of
    /// `snapshot`. The files need not be in it, and a file may occur more than once.
    pub fn from_snapshot_files(
        log: Arc<Log>,
        snapshot: &Snapshot,
        target: Target,
        files: Vec<ScanFile>,
    ) -> Self {
        let schema = snapshot.schema().clone();
        let physical_schema = snapshot.physical_schema().clone();
        Self::from_scan_files(log, schema, physical_schema, target, files)
    }

    /// Plans a scan of the live rows of `files` in the given order. They need not be committed.
    pub fn from_files(
        log: Arc<Log>,
        schema: Schema,
        physical_schema: Arc<PhysicalSchema>,
        target: Target,
        files: Vec<Arc<Add>>,
    ) -> Self {
        let files = files.into_iter().map(ScanFile::from).collect();
        Self::from_scan_files(log, schema, physical_schema, target, files)
    }

    /// Like [`Self::from_files`], for the rows that each of `files` selects.
    pub(crate) fn from_scan_files(
        log: Arc<Log>,
        schema: Schema,
        physical_schema: Arc<PhysicalSchema>,
        target: Target,
        files: Vec<ScanFile>,
    ) -> Self {
        Self {
            context: Arc::new(ScanContext {
                log,
                schema,
                physical_schema,
                constant_column_count: 0,
            }),
            target,
            files,
            matches: None,
        }
    }

    /// Appends `columns` to the schema. Their values are the [`ScanFile::constants`] of each file.
    ///
    /// # Errors
    ///
    /// Returns `Invalid` if the table has a column of the same name, and `Internal` if a file has
    /// another number of constants.
    pub fn with_constant_columns(mut self, columns: Vec<Column>) -> Result<Self> {
        let context = Arc::make_mut(&mut self.context);
        for column in columns {
            if context.schema.find_column(&column.name).is_ok() {
                bail!(
                    Invalid,
                    "this download adds the column {}, which {} already has; rename the table's column",
                    format_name(&column.name),
                    self.target.table
                );
            }
            context.schema.columns.push(column);
            context.constant_column_count += 1;
        }
        let expected_count = context.constant_column_count;
        let mut constant_counts = self.files.iter().map(|file| file.constants.len());
        if let Some(count) = constant_counts.find(|&count| count != expected_count) {
            bail!(
                Internal,
                "a file has {count} `constants`; expected {expected_count}"
            );
        }
        Ok(self)
    }

    /// Restricts the plan to the rows for which `predicate` is true, and drops the files that have
    /// none. `predicate` must be bound to the columns of [`Self::schema`].
    ///
    /// Partition values and statistics decide as many files and row groups as they can, and the
    /// predicate's columns are read for the others. With a `limit`, that stops at the row group that
    /// reaches it, and [`Self::load_row_offsets`] numbers only that many rows.
    ///
    /// # Errors
    ///
    /// Returns an error of [`Self::plan_file`] or [`RowGroupSlice::read`], or `Internal` if the plan
    /// already has a predicate.
    pub async fn filter_rows(
        self,
        predicate: &BoundPredicate,
        limit: Option<u64>,
        resources: FilterResources<'_>,
    ) -> Result<Self> {
        if self.matches.is_some() {
            bail!(Internal, "a scan plan cannot have a second `predicate`");
        }
        let matcher = RowMatcher {
            context: &self.context,
            filter: Arc::new(ScanFilter::new(&self.context, predicate)?),
            resources,
        };
        let file_matches = matcher.find_matches(self.files, limit).await?;
        let (files, matches) = file_matches.into_iter().unzip();
        Ok(Self {
            files,
            matches: Some(matches),
            ..self
        })
    }

    /// Returns each file that has a row for which `predicate` is true, with the indexes of those rows
    /// in the Parquet file. `predicate` must be bound to the columns of [`Self::schema`].
    ///
    /// # Errors
    ///
    /// Returns an error of [`Self::plan_file`] or [`RowGroupSlice::read`].
    pub async fn find_matching_rows(
        &self,
        predicate: &BoundPredicate,
        memory_pool: &MemoryPool,
    ) -> Result<Vec<(Arc<Add>, RoaringTreemap)>> {
        let matcher = RowMatcher {
            context: &self.context,
            filter: Arc::new(ScanFilter::new(&self.context, predicate)?),
            resources: FilterResources {
                read_pool: memory_pool,
                bitmap_pool: memory_pool,
                value_pool: memory_pool,
            },
        };
        matcher.find_row_indexes(self.files.clone()).await
    }

    /// Replaces the action of each file for which `find_equivalent` returns one, to share memory.
    pub fn share_actions(&mut self, mut find_equivalent: impl FnMut(&Add) -> Option<Arc<Add>>) {
        for file in &mut self.files {
            if let Some(add) = find_equivalent(&file.add) {
                file.add = add;
            }
        }
    }

    pub(crate) fn log(&self) -> &Log {
        &self.context.log
    }

    /// The table's schema, with the constant columns at its end.
    pub fn schema(&self) -> &Schema {
        &self.context.schema
    }

    pub(crate) fn physical_schema(&self) -> &PhysicalSchema {
        &self.context.physical_schema
    }

    /// The table and the selected partitions.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The selected files, in row order.
    pub fn files(&self) -> &[ScanFile] {
        &self.files
    }

    /// The total size of the selected files.
    pub fn size_bytes(&self) -> u64 {
        self.files.iter().map(|file| file.add.size).sum()
    }

    /// Estimates the memory that the result of [`Self::filter_rows`] occupies.
    pub fn estimate_match_bytes(&self) -> usize {
        let matches = self.matches.iter().flatten();
        matches.map(FileMatch::estimate_size_bytes).sum()
    }

    /// Frees the values that [`Self::filter_rows`] retained, so that later reads decode them again.
    /// Those reads return the same rows, but may encode them differently.
    pub fn release_values(&self) {
        let files = self.matches.iter().flatten();
        for row_group in files.flat_map(|file| file.row_groups.iter().flatten()) {
            *row_group.values.lock() = None;
        }
    }

    /// Returns the layout that reads `column_names`. If that is empty, it reads every column whose
    /// value the target does not fix.
    ///
    /// # Errors
    ///
    /// Returns an error of [`Target::select_columns`], for an unknown or repeated name.
    pub fn project(&self, column_names: &[String]) -> Result<Arc<Layout>> {
        let columns = self.target.select_columns(self.schema(), column_names)?;
        let columns = columns.iter().map(Column::without_length_limits).collect();
        Layout::new(columns, &self.schema().partition_columns)
    }

    /// Returns the first row of each file. Reads the footer of a file that has no row count in the log.
    ///
    /// # Errors
    ///
    /// Returns an error of [`Self::plan_file`].
    pub async fn load_row_offsets(&self) -> Result<RowOffsets> {
        let row_counts = match &self.matches {
            Some(matches) => matches.iter().map(|file| file.row_count).collect(),
            None => {
                let requests = self.files.iter().map(|file| self.count_rows(file));
                run_concurrently(requests.collect()).await?
            }
        };
        Ok(RowOffsets::from_row_counts(&row_counts))
    }

    async fn count_rows(&self, file: &ScanFile) -> Result<u64> {
        if let Some(row_count) = file.parse_row_count() {
            return Ok(row_count);
        }
        // Boxed to keep the future of the common case small.
        let reader = Box::pin(DataFileReader::open(self.log(), file.add.clone())).await?;
        Ok(reader
            .row_count()
            .saturating_sub(file.add.get_deleted_row_count()))
    }

    /// Returns one slice for each row group that has a row of the scan, in the file at `file_index`
    /// in [`Self::files`].
    ///
    /// # Errors
    ///
    /// Returns `Damaged` if the file or its deletion vector is missing or corrupt, `Unsupported` if
    /// its path is absolute, or the store's error.
    pub async fn plan_file(&self, file_index: usize) -> Result<Vec<RowGroupSlice>> {
        let file = self.open_file(file_index).await?;
        Ok(self.plan_row_groups(file_index, &file))
    }

    /// Returns the slices that cover `rows` in order, in batches to be read concurrently. `offsets`
    /// must come from this plan. A file that cannot be opened yields an error in its position.
    pub fn plan_read_batches(
        self: &Arc<Self>,
        offsets: &RowOffsets,
        rows: Range<u64>,
    ) -> impl Stream<Item = Result<Vec<RowGroupSlice>>> + Send + use<> {
        let plan = self.clone();
        let plan_file_range = move |range: FileRange| {
            let plan = plan.clone();
            async move {
                let slices = plan.plan_file(range.file_index).await?;
                Ok(trim_slices(slices, &range.rows))
            }
        };
        stream::iter(offsets.select_file_ranges(rows))
            .map(plan_file_range)
            .buffered(READ_AHEAD_FILE_COUNT)
            .ready_chunks(READ_AHEAD_FILE_COUNT)
            .flat_map(|files| stream::iter(group_into_read_batches(files)))
    }

    /// Returns what the log says about the live values of the scalar `columns` in the file at
    /// `file_index`.
    pub(crate) fn read_file_bounds(
        &self,
        file_index: usize,
        columns: &[Column],
    ) -> Result<Vec<ColumnBounds>> {
        read_file_bounds(&self.context, &self.files[file_index], columns)
    }

    pub(crate) async fn open_file(&self, file_index: usize) -> Result<Arc<OpenFile>> {
        self.context.open_file(&self.files[file_index]).await
    }

    /// Like [`Self::plan_file`], given the result of [`Self::open_file`].
    pub(crate) fn plan_row_groups(
        &self,
        file_index: usize,
        file: &Arc<OpenFile>,
    ) -> Vec<RowGroupSlice> {
        let build_slice =
            |index, rows, row_count| RowGroupSlice::new(file.clone(), index, rows, row_count);
        let file_match = self.matches.as_ref().map(|matches| &matches[file_index]);
        if let Some(row_groups) = file_match.and_then(|file| file.row_groups.as_ref()) {
            let build_matching_slice = |group: &RowGroupMatch| {
                build_slice(group.row_group_index, group.rows.clone(), group.row_count)
                    .with_values(group.values.lock().clone())
            };
            return row_groups.iter().map(build_matching_slice).collect();
        }
        (0..file.row_group_count())
            .map(|index| build_slice(index, MatchingRows::All, file.count_visible_rows(index)))
            .filter(|slice| slice.row_count() > 0)
            .collect()
    }
}

/// Groups the slices of consecutive files into batches of at most [`READ_AHEAD_BYTES`], or of one slice.
fn group_into_read_batches(
    files: Vec<Result<Vec<RowGroupSlice>>>,
) -> Vec<Result<Vec<RowGroupSlice>>> {
    let mut batches: Vec<Result<Vec<RowGroupSlice>>> = Vec::new();
    let mut batch_bytes = 0;
    for file in files {
        let slices = match file {
            Ok(slices) => slices,
            Err(error) => {
                batches.push(Err(error));
                continue;
            }
        };
        for slice in slices {
            batch_bytes += slice.estimated_size_bytes();
            match batches.last_mut() {
                Some(Ok(batch)) if batch_bytes <= READ_AHEAD_BYTES => batch.push(slice),
                _ => {
                    batch_bytes = slice.estimated_size_bytes();
                    batches.push(Ok(vec![slice]));
                }
            }
        }
    }
    batches
}
