//! The output of `tunnel migrate tree`.

use indicatif::DecimalBytes;
use serde_json::{Map, Value, json};
use tunnel_bulk::migrate::{MigrationSummary, OwnerStep};
use tunnel_types::{Error, ErrorKind, Result, quote_text};

use crate::output::console::Console;
use crate::output::text::{format_count, format_json_table};

/// The maximum number of owners that an error message names for each state.
const MAX_LISTED_OWNERS: usize = 20;

/// An owner's state as users see it. Several internal steps count as locked.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OwnerState {
    Pending,
    Copying,
    Locked,
    Switched,
    Copied,
    Failed,
}

impl OwnerState {
    const ALL: [Self; 6] = [
        Self::Pending,
        Self::Copying,
        Self::Locked,
        Self::Switched,
        Self::Copied,
        Self::Failed,
    ];

    fn from_step(step: OwnerStep) -> Self {
        match step {
            OwnerStep::Pending => Self::Pending,
            OwnerStep::Copying => Self::Copying,
            OwnerStep::Locking | OwnerStep::Switching | OwnerStep::Unlocking => Self::Locked,
            OwnerStep::Switched => Self::Switched,
            OwnerStep::Copied => Self::Copied,
            OwnerStep::Failed => Self::Failed,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Copying => "copying",
            Self::Locked => "locked",
            Self::Switched => "switched",
            Self::Copied => "copied",
            Self::Failed => "failed",
        }
    }
}

/// Formats the state of a migration.
pub(super) struct MigrationReport<'a> {
    migration: MigrationSummary,
    console: &'a Console,
}

impl<'a> MigrationReport<'a> {
    /// Renders the parameter names in the owners' reasons.
    pub(super) fn new(mut migration: MigrationSummary, console: &'a Console) -> Self {
        for (_, status) in &mut migration.owners {
            if let Some(reason) = &mut status.reason {
                *reason = console.render_message(reason).into();
            }
        }
        Self { migration, console }
    }

    /// Prints the result of `--status`.
    pub(super) fn print_status(&self) -> Result<()> {
        // The text form does not need the details of every owner, of which there may be millions.
        let details = self
            .console
            .is_json()
            .then(|| self.owners_to_json(&OwnerState::ALL));
        let result = json!({"owners": self.owner_counts_to_json(), "details": details});
        self.console.print_result(&result, || {
            let states = [OwnerState::Copying, OwnerState::Locked, OwnerState::Failed];
            let owners = self.owners_to_json(&states);
            let mut text = format!("{}\n", self.format_owner_counts());
            if !owners[0].is_null() {
                text += &format_json_table(&owners, &["owner", "state", "reason"]);
            }
            text
        })
    }

    pub(super) fn to_json(&self, is_dry_run: bool) -> Value {
        let owners = self.migration.owners.iter();
        let longest_lock_seconds = owners
            .filter_map(|(_, status)| status.locked_seconds)
            .reduce(f64::max);
        let mut result = json!(self.migration.report);
        result["dry_run"] = is_dry_run.into();
        result["owners"] = self.owner_counts_to_json().into();
        result["details"] = self.owners_to_json(&[OwnerState::Locked, OwnerState::Failed]);
        result["longest_lock_seconds"] = json!(longest_lock_seconds);
        result["seconds"] = self.console.elapsed_seconds().into();
        result
    }

    pub(super) fn format_summary(&self, destination: &str, is_dry_run: bool) -> String {
        let report = &self.migration.report;
        let files = format!(
            "{} ({})",
            format_count(report.copied_count, "file"),
            DecimalBytes(report.copied_bytes)
        );
        let mut summary = if is_dry_run {
            let owners = format_count(self.migration.owners.len() as u64, "owner");
            format!("dry run: would copy {files} of {owners} to {destination}")
        } else {
            format!(
                "copied {files} to {destination}; {}",
                self.format_owner_counts()
            )
        };
        for (count, description) in [
            (
                report.removed_count,
                "deleted from the source, and so removed from the destination",
            ),
            (report.skipped_count, "skipped"),
            (report.destination_only_count, "only at the destination"),
        ] {
            if count > 0 {
                summary += &format!("; {count} {description}");
            }
        }
        if let Some(path) = &report.entries_file {
            summary += &format!("; see {path}");
        }
        summary
    }

    /// Returns an error that describes the remaining work, or `None` if the migration is complete.
    pub(super) fn build_incomplete_error(&self) -> Option<Error> {
        let MigrationSummary { report, error, .. } = &self.migration;
        let mut clauses = Vec::from_iter(error.as_ref().map(Error::to_string));
        clauses.extend(self.describe_owners(
            OwnerState::Locked,
            "still locked, until a run whose hooks succeed",
        ));
        clauses.extend(self.describe_owners(OwnerState::Failed, "failed"));
        if report.failed_count > 0 {
            let files = format_count(report.failed_count, "file");
            clauses.push(match &report.entries_file {
                Some(path) => format!("{files} could not be copied (see {path})"),
                None => format!("{files} could not be copied"),
            });
        }
        if report.new_owner_count > 0 {
            let owners = format_count(report.new_owner_count, "owner");
            clauses.push(format!("{owners} appeared during the run"));
        }
        if clauses.is_empty() {
            return None;
        }
        let message = clauses.join("; ");
        Some(match error {
            Some(error) => error.clone().with_message(message),
            None => Error::new(ErrorKind::Storage, message),
        })
    }

    /// Counts and names the owners in `state`, if there are any.
    fn describe_owners(&self, state: OwnerState, description: &str) -> Option<String> {
        let owner_count = self.list_owners(state).count();
        if owner_count == 0 {
            return None;
        }
        let mut names: Vec<_> = self
            .list_owners(state)
            .take(MAX_LISTED_OWNERS)
            .map(quote_text)
            .collect();
        if owner_count > MAX_LISTED_OWNERS {
            names.push("and more that `status` lists".into());
        }
        let owners = format_count(owner_count as u64, "owner");
        Some(format!("{owners} {description}: {}", names.join(", ")))
    }

    fn list_owners(&self, state: OwnerState) -> impl Iterator<Item = &str> {
        self.migration
            .owners
            .iter()
            .filter(move |(_, status)| OwnerState::from_step(status.step) == state)
            .map(|(owner, _)| owner.as_str())
    }

    /// Formats `3 owners: 2 switched, 1 failed`.
    fn format_owner_counts(&self) -> String {
        let total = format_count(self.migration.owners.len() as u64, "owner");
        let state_counts: Vec<_> = self
            .owner_counts_to_json()
            .into_iter()
            .filter(|(_, count)| *count != 0)
            .map(|(state, count)| format!("{count} {state}"))
            .collect();
        if state_counts.is_empty() {
            total
        } else {
            format!("{total}: {}", state_counts.join(", "))
        }
    }

    fn owner_counts_to_json(&self) -> Map<String, Value> {
        OwnerState::ALL
            .into_iter()
            .map(|state| (state.name().into(), self.list_owners(state).count().into()))
            .collect()
    }

    fn owners_to_json(&self, states: &[OwnerState]) -> Value {
        let owners = self.migration.owners.iter();
        owners
            .filter_map(|(owner, status)| {
                let state = OwnerState::from_step(status.step);
                states.contains(&state).then(|| {
                    json!({
                        "owner": owner,
                        "state": state.name(),
                        "reason": status.reason,
                        "locked_seconds": status.locked_seconds,
                    })
                })
            })
            .collect()
    }
}
