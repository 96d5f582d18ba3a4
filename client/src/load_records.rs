//! Reads and forgets a table's load records. A commit updates one, with a [`LoadUpdate`].

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use tunnel_formats::input::ListedFile;
use tunnel_proto::v1;
use tunnel_runtime::cpu;
use tunnel_types::{Error, ErrorKind, Result, Target, bail, quote_text};

use crate::session::{
    Blocks, CommitOptions, LoadUpdate, MAX_CONCURRENT_PAGES, SessionOptions, UploadSession,
};
use crate::transport::{Stub, Transport};

/// A read starts again if the record changes during it, up to this many times in all.
const MAX_READ_ATTEMPTS: u32 = 10;

/// What a scheduled load has already added to a table: a cursor, a list of files, or both.
///
/// Read the record, upload what it lacks, and commit with the result of [`Self::build_update`]. The
/// rows and the record are then in one version, and of two concurrent runs only one commits.
#[derive(Clone, Debug, Default)]
pub struct LoadRecord {
    /// Identifies the source: 1 to 1,024 bytes, with no control character.
    pub name: String,
    /// Up to 8 KiB of text that only clients interpret, such as a cursor.
    pub value: String,
    /// The fingerprint of each loaded file, by name. A listing leaves it empty.
    pub files: HashMap<String, String>,
    /// Whether the record has files, also in a listing.
    pub has_files: bool,
    /// The table version that wrote the record, or `None` if it does not exist.
    pub version: Option<u64>,
    /// The last version after `version` that truncated or overwrote the whole table. That keeps the
    /// record, although it removes the rows.
    pub overwritten_version: Option<u64>,
    /// Whether `overwritten_version` added rows, which may include input that the record lacks.
    pub has_overwrite_rows: bool,
    /// An arbitrary number that differs after each commit, restore or removal of the record, and
    /// after an overwrite that adds rows.
    pub revision: u64,
    /// Whether the table has a primary key.
    pub has_primary_key: bool,
    /// A copy of the files, if most stored fingerprints are superseded, so that an update drops those.
    compacted_files: Option<Vec<(String, String)>>,
}

impl LoadRecord {
    /// Returns the update that sets `value`, and adds `files` or replaces their fingerprints. Its commit
    /// fails with `Conflict` if the record has changed since it was read.
    pub fn build_update(&self, value: String, files: Vec<(String, String)>) -> LoadUpdate {
        let compacted_files = self.compacted_files.iter().flatten().cloned();
        LoadUpdate {
            name: self.name.clone(),
            revision: self.revision,
            value,
            files: compacted_files.chain(files).collect(),
            replaces_files: self.compacted_files.is_some(),
        }
    }

    /// Like [`Self::build_update`], but `files` replace those of the record.
    pub(crate) fn build_replacement(
        &self,
        value: String,
        files: Vec<(String, String)>,
    ) -> LoadUpdate {
        LoadUpdate {
            name: self.name.clone(),
            revision: self.revision,
            value,
            files: files.into(),
            replaces_files: true,
        }
    }

    fn add_pages(&mut self, pages: Vec<Vec<(String, String)>>) {
        let stored_count = pages.iter().map(Vec::len).sum();
        self.files.reserve(stored_count);
        self.files.extend(pages.into_iter().flatten());
        if stored_count > 2 * self.files.len() {
            self.compacted_files = Some(sort_files(self.files.clone()));
        }
    }

    fn from_message(message: v1::LoadRecord) -> Self {
        Self {
            name: message.name,
            value: message.value,
            files: HashMap::new(),
            has_files: message.page_count > 0,
            version: message.version,
            overwritten_version: message.overwritten_version,
            has_overwrite_rows: message.has_overwrite_rows,
            revision: message.revision,
            has_primary_key: message.has_primary_key,
            compacted_files: None,
        }
    }
}

/// Records belong to a table, and not to a partition.
fn remove_partition(target: &Target) -> Target {
    target.table.clone().into()
}

/// Returns the record `name` with its files. It is empty if it or the table does not exist.
pub(crate) async fn read_load_record(
    transport: &Arc<Transport>,
    table: &Target,
    name: &str,
) -> Result<LoadRecord> {
    let request = v1::LoadRecordRequest {
        target: Some((&remove_partition(table)).into()),
        name: name.into(),
    };
    for _ in 1..MAX_READ_ATTEMPTS {
        match read_one_revision(transport, &request).await {
            Err(error) if matches!(error.kind(), ErrorKind::Conflict | ErrorKind::NotFound) => {}
            result => return result,
        }
    }
    read_one_revision(transport, &request).await
}

async fn read_one_revision(
    transport: &Transport,
    request: &v1::LoadRecordRequest,
) -> Result<LoadRecord> {
    let send = async |mut stub: Stub, request| stub.get_load_record(request).await;
    let message = transport.call_with_retry(request.clone(), send).await?;
    let mut reads = Vec::new();
    for page_index in 0..message.page_count {
        let page_request = v1::ReadLoadedFilesRequest {
            target: request.target.clone(),
            name: request.name.clone(),
            revision: message.revision,
            page_index,
        };
        reads.push(read_page(transport, page_request));
    }
    let pages = stream::iter(reads).buffered(MAX_CONCURRENT_PAGES);
    let pages: Vec<_> = pages.try_collect().await?;

    let mut record = LoadRecord::from_message(message);
    cpu::spawn(move || {
        record.add_pages(pages);
        Ok(record)
    })
    .await
}

async fn read_page(
    transport: &Transport,
    request: v1::ReadLoadedFilesRequest,
) -> Result<Vec<(String, String)>> {
    let send = async |mut stub: Stub, request| stub.read_loaded_files(request).await;
    let page = transport.call_with_retry(request, send).await?;
    cpu::spawn(move || {
        if crc32fast::hash(&page.files) != page.crc32 {
            bail!(
                Checksum,
                "a list of loaded files was corrupted in transit; try again"
            );
        }
        serde_json::from_slice(&page.files).map_err(|cause| {
            let context = "a list of loaded files is malformed";
            Error::from_source(ErrorKind::Damaged, context, cause)
        })
    })
    .await
}

/// A fixed order makes equal updates have equal pages.
fn sort_files(files: HashMap<String, String>) -> Vec<(String, String)> {
    let mut files = Vec::from_iter(files);
    files.sort_unstable();
    files
}

/// Returns the records of `table` without their files, in the order of their names.
pub(crate) async fn list_load_records(
    transport: &Arc<Transport>,
    table: &Target,
) -> Result<Vec<LoadRecord>> {
    let request = v1::TableRequest {
        target: Some((&remove_partition(table)).into()),
    };
    let send = async |mut stub: Stub, request| stub.list_load_records(request).await;
    let messages = transport.call_with_retry(request, send).await?.records;
    Ok(messages.into_iter().map(LoadRecord::from_message).collect())
}

async fn read_existing_record(
    transport: &Arc<Transport>,
    table: &Target,
    name: &str,
) -> Result<LoadRecord> {
    let record = read_load_record(transport, table, name).await?;
    if record.version.is_none() {
        bail!(
            NotFound,
            "{} has no load record {}; check the table's name, and list its load records to see theirs",
            table.table,
            quote_text(name)
        );
    }
    Ok(record)
}

/// Returns the sorted names of the files in the record `name`, which must exist.
pub(crate) async fn list_loaded_files(
    transport: &Arc<Transport>,
    table: &Target,
    name: &str,
) -> Result<Vec<String>> {
    let record = read_existing_record(transport, table, name).await?;
    let mut file_names = Vec::from_iter(record.files.into_keys());
    file_names.sort_unstable();
    Ok(file_names)
}

/// Returns the new version. It is never retried, since a load may have written the record again.
pub(crate) async fn forget_load_record(
    transport: &Arc<Transport>,
    table: &Target,
    name: &str,
) -> Result<u64> {
    let request = v1::LoadRecordRequest {
        target: Some((&remove_partition(table)).into()),
        name: name.into(),
    };
    let hint = "list the table's load records to see whether it was forgotten";
    let send = async |mut stub: Stub| stub.forget_load_record(request).await;
    Ok(transport.call_once(hint, send).await?.version)
}

/// Removes `file_names` from the record `name`, in a commit with no rows. Returns the new version.
pub(crate) async fn forget_loaded_files(
    transport: &Arc<Transport>,
    table: &Target,
    name: &str,
    file_names: &[String],
) -> Result<u64> {
    if file_names.is_empty() {
        bail!(
            Invalid,
            "the list of files to forget is empty; name at least one, or forget the whole load record"
        );
    }
    let table = remove_partition(table);
    let mut record = read_existing_record(transport, &table, name).await?;
    let mut recorded_names = Vec::new();
    for file_name in file_names {
        let is_recorded = |name: &String| record.files.contains_key(name);
        let recorded_name = Some(file_name.clone())
            .filter(is_recorded)
            .or_else(|| ListedFile::resolve_location(Path::new(file_name)).filter(is_recorded));
        let Some(recorded_name) = recorded_name else {
            bail!(
                NotFound,
                "the load record {} of {table} has no file {}; list its files to see their names",
                quote_text(name),
                quote_text(file_name)
            );
        };
        recorded_names.push(recorded_name);
    }
    for recorded_name in &recorded_names {
        record.files.remove(recorded_name);
    }
    let files = sort_files(std::mem::take(&mut record.files));
    let update = record.build_replacement(record.value.clone(), files);
    commit_without_rows(transport, &table, update).await
}

/// Commits only `update`. Returns the new version.
pub(crate) async fn commit_without_rows(
    transport: &Arc<Transport>,
    table: &Target,
    update: LoadUpdate,
) -> Result<u64> {
    let options = CommitOptions {
        load_update: Some(update),
        ..CommitOptions::default()
    };
    let table = remove_partition(table);
    let session = UploadSession::create(transport, &table, &SessionOptions::default()).await?;
    let result = session.commit(Blocks::Ids(Vec::new()), &options).await;
    if result
        .as_ref()
        .is_err_and(|error| error.kind() != ErrorKind::OutcomeUnknown)
    {
        // Best effort: a session that stays open expires.
        let _ = session.abort().await;
    }
    Ok(result?.version)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn update_replaces_the_files_once_most_fingerprints_are_superseded() {
        let build_file =
            |name: &str, fingerprint: usize| (name.to_owned(), fingerprint.to_string());
        let build_update = |page_count| {
            let mut record = LoadRecord::default();
            let pages = (0..page_count).map(|index| vec![build_file("a", index)]);
            record.add_pages(pages.collect());
            // A caller may consume the public field.
            record.files.clear();
            record.build_update(String::new(), vec![build_file("b", 0)])
        };
        let update = build_update(2);
        assert!(!update.replaces_files);
        assert_eq!(*update.files, [build_file("b", 0)]);
        let update = build_update(3);
        assert!(update.replaces_files);
        assert_eq!(*update.files, [build_file("a", 2), build_file("b", 0)]);
    }
}
