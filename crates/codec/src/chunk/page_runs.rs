//! Splits a chunk into runs of consecutive pages that can be decoded independently.

use std::ops::Range;

use tunnel_types::Result;

use super::column_chunk::Chunk;
use super::declared_sizes::read_page_sizes;
use super::pages::{Page, PageKind};

/// Consecutive data pages of a chunk.
pub(crate) struct PageRun {
    /// The position of the pages in the chunk's data.
    byte_range: Range<usize>,
    /// The number of values, including NULLs.
    pub(crate) value_count: usize,
    uncompressed_bytes: usize,
}

impl PageRun {
    fn is_smaller_than(&self, min_bytes: usize) -> bool {
        self.value_count == 0 || self.uncompressed_bytes < min_bytes
    }

    /// Returns the pages as a chunk that is only fit for decoding, since it has no CRC.
    pub(crate) fn slice_chunk(&self, chunk: &Chunk) -> Chunk {
        Chunk {
            codec: chunk.codec,
            crc: 0,
            data: chunk.data.slice(self.byte_range.clone()),
            statistics: None,
        }
    }
}

/// Splits `chunk` into runs of at least `min_run_bytes` uncompressed bytes, unless it is smaller.
///
/// Returns no run if it has a dictionary page, on which its other pages depend.
pub(crate) fn split_page_runs(chunk: &Chunk, min_run_bytes: usize) -> Result<Vec<PageRun>> {
    let mut runs = Vec::<PageRun>::new();
    let mut input = &chunk.data[..];
    while !input.is_empty() {
        let start = chunk.data.len() - input.len();
        let uncompressed_bytes = read_page_sizes(input)?.uncompressed_bytes;
        let page = Page::read(&mut input)?;
        if matches!(page.kind, PageKind::Dictionary) {
            return Ok(Vec::new());
        }
        runs.push(PageRun {
            byte_range: start..chunk.data.len() - input.len(),
            value_count: page.value_count,
            uncompressed_bytes,
        });
        merge_last_runs_if(&mut runs, |previous, _| {
            previous.is_smaller_than(min_run_bytes)
        });
    }
    merge_last_runs_if(&mut runs, |_, last| last.is_smaller_than(min_run_bytes));
    Ok(runs)
}

fn merge_last_runs_if(runs: &mut Vec<PageRun>, should_merge: impl Fn(&PageRun, &PageRun) -> bool) {
    if let [.., previous, last] = &mut runs[..]
        && should_merge(previous, last)
    {
        previous.byte_range.end = last.byte_range.end;
        previous.value_count += last.value_count;
        previous.uncompressed_bytes += last.uncompressed_bytes;
        runs.pop();
    }
}
