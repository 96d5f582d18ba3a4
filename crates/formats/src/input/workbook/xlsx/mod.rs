//! The Office Open XML format: a ZIP archive of XML parts.
//!
//! `calamine` decodes a sheet on one thread, and reads a formula that has no result as an empty cell.
//! This reader instead splits a sheet's XML at row boundaries, so that every core decodes rows. The
//! tests compare its cells with those of `calamine`.

mod package;
mod shared_strings;
mod styles;
mod workbook;
mod worksheet;
mod xml;

pub(super) use package::MAX_EXPANSION_RATIO;
pub(super) use workbook::XlsxWorkbook;
pub(super) use worksheet::XmlRows;
