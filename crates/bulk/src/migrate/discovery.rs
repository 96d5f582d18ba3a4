//! Finds the owners in the source, and selects those that a run migrates.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use tunnel_runtime::run_blocking;
use tunnel_types::{Error, ErrorKind, Result, bail, format_name, quote_text};

use super::context::MigrationContext;
use super::journal::OwnerStep;
use super::source::{SourceEntry, walk_directory};

/// The source's content down to the owner depth.
#[derive(Default)]
pub(super) struct SourceListing {
    pub(super) owners: BTreeSet<String>,
    /// Whether there are entries that belong to no owner.
    pub(super) has_root_entries: bool,
}

/// With `reports_root_entries`, entries that belong to no owner are reported as not copied.
pub(super) async fn list_source(
    context: &Arc<MigrationContext>,
    reports_root_entries: bool,
) -> Result<SourceListing> {
    let context = context.clone();
    run_blocking(move || {
        let MigrationContext {
            source,
            options,
            reporter,
            ..
        } = &*context;
        source.read_dir().map_err(|cause| {
            let problem = format!(
                "the source {} is not a readable directory",
                source.display()
            );
            Error::from_source(ErrorKind::NotFound, problem, cause)
        })?;
        let mut listing = SourceListing::default();
        walk_directory(source, Some(options.owner_depth), |path, entry| {
            if let SourceEntry::OwnerDirectory = entry {
                listing.owners.insert(path);
            } else if let Some((status, reason)) = options.classify_uncopied_entry(entry) {
                listing.has_root_entries = true;
                if reports_root_entries {
                    reporter.report_entry(path, status, &reason);
                }
            }
            ControlFlow::Continue(())
        });
        Ok(listing)
    })
    .await
}

/// Returns the requested owners, by default all of `existing_owners`. A switched owner may be
/// requested even if its source directory has been deleted.
pub(super) fn select_owners(
    context: &MigrationContext,
    existing_owners: &BTreeSet<String>,
) -> Result<BTreeSet<String>> {
    let Some(requested_owners) = &context.options.owners else {
        return Ok(existing_owners.clone());
    };
    for owner in requested_owners {
        if !existing_owners.contains(owner)
            && context.journal.get_step(owner) != OwnerStep::Switched
        {
            bail!(
                NotFound,
                "there is no owner {} in {}; an owner is the path of a directory at depth {}",
                quote_text(owner),
                format_name(context.source.display()),
                context.options.owner_depth
            );
        }
    }
    Ok(requested_owners.iter().cloned().collect())
}
