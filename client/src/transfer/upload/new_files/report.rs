//! The messages about the files that a run does not load, or loads again.

use std::collections::BTreeMap;

use tunnel_codec::mapping::format_name_list;
use tunnel_formats::input::ListedFile;
use tunnel_runtime::progress::Progress;
use tunnel_types::{Error, Result, TableName, bail, error, quote_text};

use super::plan::LoadPlan;
use crate::transfer::upload::changed_file_policy::ChangedFilePolicy;

/// Returns the path of each file in `entries`, which start with an index in `files`.
pub(super) fn list_paths<T>(files: &[ListedFile], entries: &[(usize, T)]) -> Vec<String> {
    entries
        .iter()
        .map(|(index, _)| files[*index].path().to_owned())
        .collect()
}

/// Fails if `plan` has a file whose rows may or may not be in `table`.
pub(super) fn reject_changed_files(
    files: &[ListedFile],
    plan: &LoadPlan,
    table: &TableName,
) -> Result<()> {
    if !plan.changed_files.is_empty() {
        return Err(build_changed_files_error(files, plan, table));
    }
    if let Some(description) = describe_ambiguous_files(files, plan) {
        bail!(
            Conflict,
            "{description}, so nothing was uploaded to {table}; pass `changed_files=skip` or remove them if they are copies, or pass `changed_files=reload` to load them as new files"
        );
    }
    Ok(())
}

fn describe_ambiguous_files(files: &[ListedFile], plan: &LoadPlan) -> Option<String> {
    let (index, location) = plan.ambiguous_files.first()?;
    Some(format!(
        "{} may be either new or copied from loaded files ({} has the content of {})",
        format_name_list(list_paths(files, &plan.ambiguous_files)),
        quote_text(files[*index].path()),
        quote_text(location)
    ))
}

fn build_changed_files_error(files: &[ListedFile], plan: &LoadPlan, table: &TableName) -> Error {
    let mut changed_files = plan.changed_files.iter();
    let directory_hint = changed_files
        .find(|(index, location)| files[*index].location() != location)
        .map_or_default(|(index, location)| {
            format!(
                ". {} is taken for the loaded file {}; if those are different directories that use the same names, upload their common parent instead",
                quote_text(files[*index].path()),
                quote_text(location)
            )
        });
    error!(
        Conflict,
        "{} changed after being loaded into {table}, so nothing was uploaded; pass `changed_files=skip` to load only the new files, or `changed_files=reload` to load the changed ones again, in addition to their earlier rows{directory_hint}",
        format_name_list(list_paths(files, &plan.changed_files))
    )
}

pub(super) fn report_plan(
    files: &[ListedFile],
    plan: &LoadPlan,
    policy: ChangedFilePolicy,
    progress: &Progress,
) {
    if files.is_empty() {
        progress.send_notice("the input contains or matches no file");
    }
    if let Some((index, location)) = plan.moved_files.first() {
        progress.send_notice(format!(
            "skipped the files that were loaded under another path ({} in all), such as {}, which was {}",
            plan.moved_files.len(),
            quote_text(files[*index].path()),
            quote_text(location)
        ));
    }
    let mut paths_by_reason = BTreeMap::<_, Vec<_>>::new();
    for &(index, reason) in &plan.deferred_files {
        paths_by_reason
            .entry(reason)
            .or_default()
            .push(files[index].path());
    }
    for (reason, paths) in paths_by_reason {
        progress.send_notice(format!(
            "left {} for a later run: {}",
            format_name_list(paths),
            reason.describe()
        ));
    }
    if let Some(description) = describe_ambiguous_files(files, plan) {
        let consequence = match policy {
            ChangedFilePolicy::Reload => "loaded",
            ChangedFilePolicy::Fail | ChangedFilePolicy::Skip => "skipped",
        };
        progress.send_notice(format!("{description}; they are {consequence}"));
    }
    if !plan.changed_files.is_empty() {
        let consequence = match policy {
            ChangedFilePolicy::Reload => "the earlier rows stay, unless an upsert replaces them",
            ChangedFilePolicy::Fail | ChangedFilePolicy::Skip => "the new content is skipped",
        };
        progress.send_notice(format!(
            "{} changed after being loaded; {consequence}",
            format_name_list(list_paths(files, &plan.changed_files))
        ));
    }
}
