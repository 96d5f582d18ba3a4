//! Finds and counts the rows of a scan that satisfy a predicate, so that they can be numbered.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_buffer::BooleanBuffer;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use roaring::RoaringTreemap;
use tunnel_runtime::{MemoryPool, MemoryReservation, cpu};
use tunnel_types::Result;

use super::file::{OpenFile, ScanContext, ScanFile};
use super::filter::{BoundsMatch, EvaluatedRows, ScanFilter};
use super::matched_values::MatchedValues;
use crate::concurrency::MAX_CONCURRENT_REQUESTS;
use crate::delta::actions::Add;

/// The number of files whose statistics one task of the CPU pool parses.
const FILES_PER_TASK: usize = 512;
/// A scan with a limit reads little ahead, since its first row groups may have enough rows.
const LIMITED_CONCURRENCY: usize = 4;

/// The memory that [`ScanPlan::filter_rows`](crate::ScanPlan::filter_rows) may use.
#[derive(Clone, Copy)]
pub struct FilterResources<'a> {
    /// For the chunks that are being evaluated.
    pub read_pool: &'a MemoryPool,
    /// For the bitmaps that the plan retains. A row group whose bitmap does not fit is evaluated
    /// again when it is read.
    pub bitmap_pool: &'a MemoryPool,
    /// For the values of the predicate's columns in the matching rows, which the plan retains until
    /// [`ScanPlan::release_values`](crate::ScanPlan::release_values). Others are decoded again.
    pub value_pool: &'a MemoryPool,
}

/// The rows of a row group that satisfy the predicate.
#[derive(Clone)]
pub(super) enum MatchingRows {
    /// Every visible row.
    All,
    /// One bit for each row of the row group.
    Retained {
        bitmap: BooleanBuffer,
        _reservation: MemoryReservation,
    },
    /// The visible rows that satisfy the filter's conjuncts at these indexes.
    Recomputed(Arc<ScanFilter>, Vec<usize>),
}

pub(super) struct RowGroupMatch {
    pub(super) row_group_index: usize,
    pub(super) row_count: usize,
    pub(super) rows: MatchingRows,
    pub(super) values: Mutex<Option<Arc<MatchedValues>>>,
}

/// The matching rows of a file that has at least one.
pub(super) struct FileMatch {
    /// In the last file of a scan with a limit, only the rows within that limit count.
    pub(super) row_count: u64,
    /// The row groups that have a matching row, or `None` if the log shows that all rows match.
    pub(super) row_groups: Option<Vec<RowGroupMatch>>,
}

impl FileMatch {
    pub(super) fn estimate_size_bytes(&self) -> usize {
        let get_size_bytes = |row_group: &RowGroupMatch| match &row_group.rows {
            MatchingRows::Retained { bitmap, .. } => bitmap.inner().capacity(),
            MatchingRows::All | MatchingRows::Recomputed(..) => 0,
        };
        let row_groups = self.row_groups.as_deref().unwrap_or_default();
        size_of_val(row_groups) + row_groups.iter().map(get_size_bytes).sum::<usize>()
    }
}

/// A file, or one of its row groups, whose statistics do not exclude every row.
enum Candidate {
    /// All rows of the file match. This is their number.
    File(u64),
    RowGroup {
        file: Arc<OpenFile>,
        row_group_index: usize,
        /// The conjuncts that statistics do not decide.
        conjunct_indexes: Vec<usize>,
    },
}

/// The result of evaluating a [`Candidate`].
enum CandidateMatch {
    File(u64),
    RowGroup(RowGroupMatch),
}

/// Searches files for the rows that satisfy a filter.
pub(super) struct RowMatcher<'a> {
    pub(super) context: &'a Arc<ScanContext>,
    pub(super) filter: Arc<ScanFilter>,
    pub(super) resources: FilterResources<'a>,
}

impl RowMatcher<'_> {
    /// Returns the files that have matching rows, in order, up to the first `limit` such rows.
    pub(super) async fn find_matches(
        &self,
        files: Vec<ScanFile>,
        limit: Option<u64>,
    ) -> Result<Vec<(ScanFile, FileMatch)>> {
        let concurrency = limit.map_or(MAX_CONCURRENT_REQUESTS / 2, |_| LIMITED_CONCURRENCY);
        let files = Arc::<[ScanFile]>::from(files);
        let mut matches = self
            .stream_candidates(&files, concurrency)
            .map(|candidate| async move {
                let (file_index, candidate) = candidate?;
                let result = self.evaluate_candidate(candidate).await;
                result.map(|candidate_match| (file_index, candidate_match))
            })
            .buffered(concurrency)
            .boxed();

        let mut remaining_row_count = limit.unwrap_or(u64::MAX);
        let mut file_matches = Vec::<(ScanFile, FileMatch)>::new();
        let mut last_file_index = None;
        while remaining_row_count > 0
            && let Some((file_index, candidate_match)) = matches.try_next().await?
        {
            let (row_count, row_group) = match candidate_match {
                CandidateMatch::File(row_count) => (row_count, None),
                CandidateMatch::RowGroup(row_group) => {
                    (row_group.row_count as u64, Some(row_group))
                }
            };
            if row_count == 0 {
                continue;
            }
            let row_count = row_count.min(remaining_row_count);
            remaining_row_count -= row_count;
            match file_matches.last_mut() {
                Some((_, file_match)) if last_file_index == Some(file_index) => {
                    file_match.row_count += row_count;
                    file_match
                        .row_groups
                        .get_or_insert_default()
                        .extend(row_group);
                }
                _ => {
                    let file_match = FileMatch {
                        row_count,
                        row_groups: row_group.map(|row_group| vec![row_group]),
                    };
                    file_matches.push((files[file_index].clone(), file_match));
                }
            }
            last_file_index = Some(file_index);
        }
        Ok(file_matches)
    }

    /// Returns the files that have matching rows, in order, with the indexes of those rows.
    pub(super) async fn find_row_indexes(
        &self,
        files: Vec<ScanFile>,
    ) -> Result<Vec<(Arc<Add>, RoaringTreemap)>> {
        let concurrency = MAX_CONCURRENT_REQUESTS / 2;
        let files = &Arc::<[ScanFile]>::from(files);
        let mut matches = self
            .stream_candidates(files, concurrency)
            .map(|candidate| async move {
                let (file_index, candidate) = candidate?;
                let result = self.collect_rows(&files[file_index], candidate).await;
                result.map(|rows| (file_index, rows))
            })
            .buffered(concurrency)
            .boxed();
        let mut rows_by_file = BTreeMap::<usize, RoaringTreemap>::new();
        while let Some((file_index, rows)) = matches.try_next().await? {
            if !rows.is_empty() {
                *rows_by_file.entry(file_index).or_default() |= rows;
            }
        }
        let rows_by_file = rows_by_file.into_iter();
        Ok(Vec::from_iter(rows_by_file.map(|(file_index, rows)| {
            (files[file_index].add.clone(), rows)
        })))
    }

    /// Yields each candidate with the index of its file, in order.
    fn stream_candidates<'a>(
        &'a self,
        files: &'a Arc<[ScanFile]>,
        concurrency: usize,
    ) -> BoxStream<'a, Result<(usize, Candidate)>> {
        // Unlike `try_buffered`, `buffered` keeps errors in order, so a file past a limit cannot
        // fail the scan.
        stream::iter((0..files.len()).step_by(FILES_PER_TASK))
            .map(|first_index| self.prune_files(files, first_index))
            .buffered(cpu::get_thread_count())
            .flat_map(flatten_result)
            .map(move |file| async move {
                let (file_index, row_count) = file?;
                self.list_candidates(files, file_index, row_count).await
            })
            .buffered(concurrency)
            .flat_map(flatten_result)
            .boxed()
    }

    /// Returns the indexes in `scan_file` of the matching rows of `candidate`.
    async fn collect_rows(
        &self,
        scan_file: &ScanFile,
        candidate: Candidate,
    ) -> Result<RoaringTreemap> {
        let (file, row_group_index, conjunct_indexes) = match candidate {
            Candidate::File(row_count) => {
                return self.context.load_visible_rows(scan_file, row_count).await;
            }
            Candidate::RowGroup {
                file,
                row_group_index,
                conjunct_indexes,
            } => (file, row_group_index, conjunct_indexes),
        };
        if conjunct_indexes.is_empty() {
            return Ok(file.collect_visible_rows(row_group_index));
        }
        let first_row = file.get_row_range(row_group_index).start;
        let bitmap = self
            .evaluate_rows(file, row_group_index, conjunct_indexes)
            .await?
            .bitmap;
        let mut rows = RoaringTreemap::new();
        for (start, end) in bitmap.set_slices() {
            rows.insert_range(first_row + start as u64..first_row + end as u64);
        }
        Ok(rows)
    }

    /// Reserves memory for [`ScanFilter::evaluate_rows`], and calls it.
    async fn evaluate_rows(
        &self,
        file: Arc<OpenFile>,
        row_group_index: usize,
        conjunct_indexes: Vec<usize>,
    ) -> Result<EvaluatedRows> {
        let size_bytes = self.filter.estimate_memory_bytes(&file, row_group_index);
        let reservation = self.resources.read_pool.reserve(size_bytes).await?;
        let filter = self.filter.clone();
        filter
            .evaluate_rows(file, row_group_index, conjunct_indexes, Some(reservation))
            .await
    }

    /// Applies the log to the files of one task. Returns the index of each that may have a matching
    /// row, and its row count if all of its rows match.
    fn prune_files(
        &self,
        files: &Arc<[ScanFile]>,
        first_index: usize,
    ) -> impl Future<Output = Result<Vec<(usize, Option<u64>)>>> + use<> {
        let files = files.clone();
        let context = self.context.clone();
        let filter = self.filter.clone();
        cpu::spawn(move || {
            let mut remaining_files = Vec::new();
            for (index, file) in (first_index..)
                .zip(&files[first_index..])
                .take(FILES_PER_TASK)
            {
                match filter.match_file(&context, file)? {
                    BoundsMatch::None => {}
                    BoundsMatch::All => remaining_files.push((index, file.parse_row_count())),
                    BoundsMatch::Undecided(_) => remaining_files.push((index, None)),
                }
            }
            Ok(remaining_files)
        })
    }

    /// Applies the footer of the file at `file_index`, unless its matching rows are already counted.
    async fn list_candidates(
        &self,
        files: &[ScanFile],
        file_index: usize,
        row_count: Option<u64>,
    ) -> Result<Vec<(usize, Candidate)>> {
        if let Some(row_count) = row_count {
            return Ok(vec![(file_index, Candidate::File(row_count))]);
        }
        let file = self.context.open_file(&files[file_index]).await?;
        let filter = self.filter.clone();
        cpu::spawn(move || {
            let mut candidates = Vec::new();
            for row_group_index in 0..file.row_group_count() {
                if file.count_visible_rows(row_group_index) == 0 {
                    continue;
                }
                let conjunct_indexes = match filter.match_row_group(&file, row_group_index)? {
                    BoundsMatch::None => continue,
                    BoundsMatch::All => Vec::new(),
                    BoundsMatch::Undecided(indexes) => indexes,
                };
                let candidate = Candidate::RowGroup {
                    file: file.clone(),
                    row_group_index,
                    conjunct_indexes,
                };
                candidates.push((file_index, candidate));
            }
            Ok(candidates)
        })
        .await
    }

    async fn evaluate_candidate(&self, candidate: Candidate) -> Result<CandidateMatch> {
        let (file, row_group_index, conjunct_indexes) = match candidate {
            Candidate::File(row_count) => return Ok(CandidateMatch::File(row_count)),
            Candidate::RowGroup {
                file,
                row_group_index,
                conjunct_indexes,
            } => (file, row_group_index, conjunct_indexes),
        };
        let mut row_group = RowGroupMatch {
            row_group_index,
            row_count: file.count_visible_rows(row_group_index),
            rows: MatchingRows::All,
            values: Mutex::default(),
        };
        if conjunct_indexes.is_empty() {
            return Ok(CandidateMatch::RowGroup(row_group));
        }
        let EvaluatedRows { bitmap, values } = self
            .evaluate_rows(file, row_group_index, conjunct_indexes.clone())
            .await?;
        let row_count = bitmap.count_set_bits();
        if 0 < row_count && row_count < row_group.row_count {
            let values = values.reserve_memory(self.resources.value_pool);
            row_group.values = Mutex::new(values.map(Arc::new));
            let bitmap_pool = self.resources.bitmap_pool;
            row_group.rows = match bitmap_pool.try_reserve(bitmap.inner().capacity()) {
                Some(_reservation) => MatchingRows::Retained {
                    bitmap,
                    _reservation,
                },
                None => MatchingRows::Recomputed(self.filter.clone(), conjunct_indexes),
            };
        }
        row_group.row_count = row_count;
        Ok(CandidateMatch::RowGroup(row_group))
    }
}

/// Yields each item of `result`, or else its error.
fn flatten_result<T>(result: Result<Vec<T>>) -> impl Stream<Item = Result<T>> {
    stream::iter(match result {
        Ok(items) => items.into_iter().map(Ok).collect(),
        Err(error) => vec![Err(error)],
    })
}
