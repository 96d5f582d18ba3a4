//! Replaces the earlier download in an output directory, and excludes a concurrent overwrite.
//!
//! On disk, the marker is locked. An object store has no lock, so the marker holds the id of the
//! latest overwrite, and any other one fails at its next check. Until then it may complete one more
//! request, at any later time. Each request is therefore followed by a check:
//!
//! - A late write never replaces an object, and the run deletes what it has added.
//! - A late deletion cannot be undone, so the run takes the marker back and replaces everything.

use std::collections::{HashMap, HashSet};
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use tunnel_store::Store;
use tunnel_types::Result;

use super::earlier_export::{EarlierExport, is_data_key, read_listed_sizes};
use super::error::build_conflict_error;
use super::file::OutputFile;
use super::marker::{CLEANUP_TIMEOUT, create_marker, delete_marker, format_marker_name};
use super::options::OutputOptions;
use super::sink::{Sink, SinkWriter};

/// The state of one run that overwrites a directory.
pub(super) struct Overwrite {
    options: OutputOptions,
    run_id: Bytes,
    /// Whether the directory may hold an earlier download, which is not yet deleted.
    is_pending: bool,
    /// Whether this run has begun to change anything but the marker.
    has_changed_directory: bool,
    /// Whether the deletion of a finished download has begun.
    pub(super) has_deleted_export: bool,
    /// On disk, the open marker, which holds the lock and becomes the manifest.
    pub(super) manifest_writer: Option<Box<dyn SinkWriter>>,
}

impl Overwrite {
    pub(super) fn new(options: OutputOptions) -> Self {
        let start_time = SystemTime::now().duration_since(UNIX_EPOCH);
        let start_nanos = start_time.unwrap_or_default().as_nanos();
        Self {
            options,
            run_id: format!("{start_nanos}-{}\n", std::process::id()).into(),
            is_pending: true,
            has_changed_directory: false,
            has_deleted_export: false,
            manifest_writer: None,
        }
    }

    /// Creates the marker, and makes it this run's. Fails with `Conflict` if it is locked.
    pub(super) async fn acquire_marker(&mut self, sink: &dyn Sink) -> Result<()> {
        create_marker(sink, &self.options, self.run_id.clone()).await?;
        if sink.properties().supports_append {
            let name = self.options.format_manifest_name();
            self.manifest_writer = Some(sink.open_file(&name, 0)?);
        }
        Ok(())
    }

    /// Must precede the publication of any of `files`. The first call deletes the earlier download.
    pub(super) async fn prepare_publication(
        &mut self,
        sink: &dyn Sink,
        files: &[OutputFile],
    ) -> Result<()> {
        if !self.is_pending {
            return self.check_marker(sink).await;
        }
        self.delete_earlier_export(sink, files).await?;
        while !self.holds_marker(sink).await? {
            // The deletion may have included files of the overwrite that has taken the marker.
            self.acquire_marker(sink).await?;
            self.delete_earlier_export(sink, files).await?;
        }
        self.is_pending = false;
        Ok(())
    }

    /// Manifests are deleted first, so that the marker shows the directory as unfinished before any
    /// data file is missing.
    async fn delete_earlier_export(&mut self, sink: &dyn Sink, files: &[OutputFile]) -> Result<()> {
        let directory = sink.open_directory()?;
        let mut export = EarlierExport::load(&*directory).await?;
        // The listing may be that of a later overwrite, if that has taken the marker.
        self.check_marker(sink).await?;
        if sink.properties().supports_append {
            let own_names: HashSet<_> = files.iter().map(|file| &file.name).collect();
            for name in &export.partial_names {
                if !own_names.contains(name) {
                    let _locked_file = sink.open_file(name, 0)?;
                    sink.discard_file(name);
                }
            }
        }
        let own_marker = format_marker_name(&self.options);
        export.marker_keys.retain(|key| *key != own_marker);
        self.has_changed_directory = true;
        self.has_deleted_export |= !export.manifest_keys.is_empty();
        for keys in [export.manifest_keys, export.data_keys, export.marker_keys] {
            directory.delete(keys).await?;
        }
        Ok(())
    }

    /// Fails with `Conflict` unless the directory's data files are exactly `files`. A superseded
    /// overwrite may have completed one more request before it failed.
    pub(super) async fn check_files(&self, sink: &dyn Sink, files: &[OutputFile]) -> Result<()> {
        let actual_sizes = list_data_sizes(&*sink.open_directory()?).await?;
        let expected_sizes = files
            .iter()
            .map(|file| (file.name.clone(), file.size_bytes));
        if actual_sizes != expected_sizes.collect() {
            return Err(build_conflict_error());
        }
        self.check_marker(sink).await
    }

    /// Deletes the marker after a failure, unless it identifies files that no manifest lists.
    pub(super) async fn delete_unused_marker(&self, sink: &dyn Sink) {
        let cleanup = async {
            if let Ok(directory) = sink.open_directory()
                && let Ok(export) = EarlierExport::load(&*directory).await
                && !export.needs_marker
                && self.check_marker(sink).await.is_ok()
            {
                delete_marker(sink, &self.options).await;
            }
        };
        let _ = tokio::time::timeout(CLEANUP_TIMEOUT, cleanup).await;
    }

    /// After a conflict, leaves the directory either with exactly the files that its manifest lists,
    /// or with a marker and no manifest.
    pub(super) async fn repair_directory(
        &self,
        sink: &dyn Sink,
        files: &[OutputFile],
    ) -> Result<()> {
        if sink.properties().supports_append || !self.has_changed_directory {
            return Ok(());
        }
        let directory = sink.open_directory()?;
        let manifest_name = self.options.format_manifest_name();
        let listed_sizes = read_listed_sizes(&*directory, &manifest_name).await?;
        if let Some(listed_sizes) = &listed_sizes {
            let actual_sizes = list_data_sizes(&*directory).await?;
            let is_present = |(name, size_bytes)| actual_sizes.get(name) == Some(size_bytes);
            if listed_sizes.iter().all(is_present) {
                let names = files.iter().map(|file| file.name.clone());
                let unlisted_names = names.filter(|name| !listed_sizes.contains_key(name));
                return directory.delete(unlisted_names.collect()).await;
            }
        }
        if listed_sizes.is_some() {
            directory.delete(vec![manifest_name]).await?;
        }
        // An overwrite that is still running keeps its marker, and finds this run's files itself.
        if directory
            .get(&format_marker_name(&self.options))
            .await?
            .is_none()
        {
            create_marker(sink, &self.options, Bytes::new()).await?;
        }
        Ok(())
    }

    /// Fails with `Conflict` if a later overwrite has taken the marker.
    pub(super) async fn check_marker(&self, sink: &dyn Sink) -> Result<()> {
        if !self.holds_marker(sink).await? {
            return Err(build_conflict_error());
        }
        Ok(())
    }

    async fn holds_marker(&self, sink: &dyn Sink) -> Result<bool> {
        if sink.properties().supports_append {
            return Ok(true);
        }
        let marker_name = format_marker_name(&self.options);
        let content = sink.open_directory()?.get(&marker_name).await?;
        Ok(content.as_ref() == Some(&self.run_id))
    }
}

async fn list_data_sizes(directory: &dyn Store) -> Result<HashMap<String, u64>> {
    let objects = directory.list("", "").await?.into_iter();
    let data_objects = objects.filter(|object| is_data_key(&object.key));
    Ok(data_objects
        .map(|object| (object.key, object.size_bytes))
        .collect())
}
