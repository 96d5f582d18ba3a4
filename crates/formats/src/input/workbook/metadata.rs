//! The properties of a workbook that are independent of its file format.

use crate::excel::DateSystem;

#[derive(Clone, Default)]
pub(super) struct WorkbookMetadata {
    /// The sheets that have cells, in the order of their tabs.
    pub(super) sheets: Vec<SheetEntry>,
    pub(super) date_system: DateSystem,
    /// Whether the writer is one that stores 0 for a formula unless it is given the result.
    pub(super) may_have_placeholder_results: bool,
}

#[derive(Clone)]
pub(super) struct SheetEntry {
    pub(super) name: String,
    pub(super) is_visible: bool,
}
