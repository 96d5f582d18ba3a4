//! Uploads each file of a directory, a glob or an S3 prefix once.
//!
//! [`plan`] compares the listed files with the table's [`recorded`] ones, recognizes their [`copies`],
//! and defers those that are [`incomplete`]. [`run`] commits the new files' rows with their record.

mod copies;
mod incomplete;
mod plan;
mod recorded;
mod report;
mod run;

pub(super) use run::upload_new_files;
