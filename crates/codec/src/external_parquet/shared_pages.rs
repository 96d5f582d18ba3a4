//! Shares decompressed pages among the readers of one row group.
//!
//! Some writers put 100 MB in a page. The readers of all the row ranges in it would each decompress
//! it, and each hold a copy.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::ParquetError;

/// A page that the first reader to need it fills, while the others wait. `None` if that reader
/// failed, or found the end of the chunk.
type PageCell = Arc<OnceLock<Option<Page>>>;

/// The last page of a chunk that any reader has requested.
#[derive(Default)]
struct LatestPage {
    index: usize,
    cell: PageCell,
}

/// The decompressed pages that the readers of one row group share: one for each leaf. Clones refer
/// to the same pages.
#[derive(Clone)]
pub struct SharedPages(Arc<[Mutex<LatestPage>]>);

impl SharedPages {
    /// Creates the state for a row group with `leaf_count` chunks.
    pub fn new(leaf_count: usize) -> Self {
        Self((0..leaf_count).map(|_| Mutex::default()).collect())
    }

    /// Makes `inner`, which is at the start of the chunk at `leaf_index`, share its pages.
    pub(super) fn wrap_reader(
        &self,
        leaf_index: usize,
        inner: Box<dyn PageReader>,
    ) -> Box<dyn PageReader> {
        Box::new(SharingPageReader {
            inner,
            shared_pages: self.clone(),
            leaf_index,
            next_page_index: 0,
        })
    }

    /// Returns the cell of a page, which is not shared if another reader is already past it.
    fn get_cell(&self, leaf_index: usize, page_index: usize) -> PageCell {
        let latest_page = self.0[leaf_index].lock();
        let mut latest_page = latest_page.unwrap_or_else(PoisonError::into_inner);
        if page_index < latest_page.index {
            return PageCell::default();
        }
        if page_index > latest_page.index {
            latest_page.index = page_index;
            latest_page.cell = PageCell::default();
        }
        latest_page.cell.clone()
    }
}

struct SharingPageReader {
    inner: Box<dyn PageReader>,
    shared_pages: SharedPages,
    leaf_index: usize,
    next_page_index: usize,
}

impl Iterator for SharingPageReader {
    type Item = Result<Page, ParquetError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

impl PageReader for SharingPageReader {
    fn get_next_page(&mut self) -> Result<Option<Page>, ParquetError> {
        // Peeking passes over pages of unknown types, so that all readers count the same pages.
        if self.inner.peek_next_page()?.is_none() {
            return Ok(None);
        }
        let cell = self
            .shared_pages
            .get_cell(self.leaf_index, self.next_page_index);
        self.next_page_index += 1;
        let mut own_result = None;
        let shared_page = cell.get_or_init(|| {
            let result = own_result.insert(self.inner.get_next_page());
            result.as_ref().ok()?.clone()
        });
        match (own_result, shared_page) {
            (Some(result), _) => result,
            (None, Some(page)) => self.inner.skip_next_page().map(|()| Some(page.clone())),
            (None, None) => self.inner.get_next_page(),
        }
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>, ParquetError> {
        self.inner.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<(), ParquetError> {
        self.next_page_index += 1;
        self.inner.skip_next_page()
    }

    fn at_record_boundary(&mut self) -> Result<bool, ParquetError> {
        self.inner.at_record_boundary()
    }
}
