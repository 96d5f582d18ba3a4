//! Counts copied files, and reports the entries that were not copied.

use std::fs::File;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::Serialize;
use tunnel_jobs::MessageRenderer;
use tunnel_runtime::progress::Progress;

/// The number of entries in [`FileReport::entries`] and in notices. The CSV file has all of them.
const MAX_LISTED_ENTRIES: usize = 100;

/// Why an entry is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryStatus {
    /// It is excluded by design, and does not prevent a switch.
    Skipped,
    /// It could not be copied, which prevents its owner's switch.
    Failed,
    /// It exists only at the destination, and this run must not delete it.
    #[serde(rename = "extra")]
    DestinationOnly,
    /// It is an owner that was created after the run started.
    #[serde(rename = "appeared")]
    NewOwner,
}

/// A file, directory or owner that was not copied.
#[derive(Clone, Debug, Serialize)]
pub struct ReportedEntry {
    /// The path relative to the source.
    pub path: String,
    /// The category of the reason.
    #[serde(rename = "verdict")]
    pub status: EntryStatus,
    /// A message for the user.
    pub reason: String,
}

/// What one run did with files, or what a dry run would do.
#[derive(Clone, Debug, Default, Serialize)]
pub struct FileReport {
    /// The number of file copies. A file that changed during the run may count more than once.
    #[serde(rename = "files")]
    pub copied_count: u64,
    /// The total size of those copies.
    #[serde(rename = "bytes")]
    pub copied_bytes: u64,
    /// The number of copies that were deleted because the source file was deleted or renamed.
    #[serde(rename = "removed")]
    pub removed_count: u64,
    /// The number of [`EntryStatus::Skipped`] entries.
    #[serde(rename = "skipped")]
    pub skipped_count: u64,
    /// The number of [`EntryStatus::Failed`] entries.
    #[serde(rename = "failed")]
    pub failed_count: u64,
    /// The number of [`EntryStatus::DestinationOnly`] entries.
    #[serde(rename = "extra")]
    pub destination_only_count: u64,
    /// The number of [`EntryStatus::NewOwner`] entries.
    #[serde(rename = "appeared")]
    pub new_owner_count: u64,
    /// The first 100 entries.
    #[serde(rename = "exceptions")]
    pub entries: Vec<ReportedEntry>,
    /// The path of a CSV file with all entries.
    #[serde(rename = "exceptions_file")]
    pub entries_file: Option<String>,
}

/// Builds a [`FileReport`] from concurrent tasks.
pub(super) struct Reporter {
    report: Mutex<FileReport>,
    csv_path: Option<PathBuf>,
    csv_writer: Mutex<Option<csv::Writer<File>>>,
    progress: Progress,
    render_message: Option<MessageRenderer>,
}

impl Reporter {
    pub(super) fn new(
        csv_path: Option<PathBuf>,
        progress: Progress,
        render_message: Option<MessageRenderer>,
    ) -> Self {
        Self {
            report: Mutex::default(),
            csv_path,
            csv_writer: Mutex::default(),
            progress,
            render_message,
        }
    }

    pub(super) fn to_report(&self) -> FileReport {
        self.report.lock().clone()
    }

    pub(super) fn count_copied_file(&self, size_bytes: u64) {
        let mut report = self.report.lock();
        report.copied_count += 1;
        report.copied_bytes += size_bytes;
    }

    pub(super) fn count_removed_files(&self, file_count: u64) {
        self.report.lock().removed_count += file_count;
    }

    /// Every entry reaches the user: one that cannot be written to the CSV file is always sent as
    /// a notice.
    pub(super) fn report_entry(&self, path: String, status: EntryStatus, reason: &str) {
        let entry = ReportedEntry {
            path,
            status,
            reason: match &self.render_message {
                Some(render_message) => render_message(reason),
                None => reason.to_owned(),
            },
        };
        let csv_path = self.append_to_csv(&entry);
        let report = &mut *self.report.lock();
        let (counter, verb) = match status {
            EntryStatus::Skipped => (&mut report.skipped_count, "skipped"),
            EntryStatus::Failed => (&mut report.failed_count, "could not copy"),
            EntryStatus::DestinationOnly => (&mut report.destination_only_count, "kept"),
            EntryStatus::NewOwner => (&mut report.new_owner_count, "did not copy"),
        };
        *counter += 1;
        let is_listed = report.entries.len() < MAX_LISTED_ENTRIES;
        if is_listed || csv_path.is_none() {
            self.progress
                .send_notice(format!("{verb} {}: {reason}", entry.path));
        }
        if is_listed {
            report.entries.push(entry);
        }
        if let Some(csv_path) = csv_path {
            report
                .entries_file
                .get_or_insert_with(|| csv_path.to_string_lossy().into());
        }
    }

    /// Returns the file's path if the entry was written.
    fn append_to_csv(&self, entry: &ReportedEntry) -> Option<&Path> {
        let csv_path = self.csv_path.as_deref()?;
        let mut writer = self.csv_writer.lock();
        if writer.is_none() {
            *writer = csv::Writer::from_path(csv_path).ok();
        }
        let writer = writer.as_mut()?;
        writer.serialize(entry).ok()?;
        writer.flush().ok()?;
        Some(csv_path)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::EntryStatus::*;
    use super::*;

    #[test]
    fn json_format_is_stable() {
        let reporter = Reporter::new(None, Progress::default(), None);
        reporter.count_copied_file(7);
        reporter.count_removed_files(2);
        reporter.report_entry("o/a".into(), DestinationOnly, "why");
        assert_eq!(
            serde_json::to_string(&reporter.to_report()).unwrap(),
            concat!(
                r#"{"files":1,"bytes":7,"removed":2,"skipped":0,"failed":0,"extra":1,"appeared":0,"#,
                r#""exceptions":[{"path":"o/a","verdict":"extra","reason":"why"}],"#,
                r#""exceptions_file":null}"#
            )
        );
        assert_eq!(
            serde_json::to_string(&[Skipped, Failed, DestinationOnly, NewOwner]).unwrap(),
            r#"["skipped","failed","extra","appeared"]"#
        );
    }

    #[test]
    fn csv_file_has_every_entry_with_its_rendered_reason() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let reporter = Reporter::new(
            Some(file.path().into()),
            Progress::default(),
            Some(Arc::new(str::to_uppercase)),
        );
        for _ in 0..150 {
            reporter.report_entry("o/a".into(), Skipped, "why");
        }
        let report = reporter.to_report();
        assert_eq!(report.skipped_count, 150);
        assert_eq!(report.entries.len(), MAX_LISTED_ENTRIES);
        assert_eq!(
            std::fs::read_to_string(report.entries_file.unwrap()).unwrap(),
            format!("path,verdict,reason\n{}", "o/a,skipped,WHY\n".repeat(150))
        );
    }
}
