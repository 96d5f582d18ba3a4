//! Space that a disk store sets aside, so that the records that free space fit on a full disk.
//!
//! The reserve is a set of small files. A write that finds the disk full deletes one and tries
//! again, so a concurrent writer can take only one file's space at a time.

use std::error::Error as _;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use tunnel_types::Error;

use super::path::DiskPath;
use crate::traits::ReserveShare;

const RESERVE_DIRECTORY: &str = "_tunnel/reserve";
const FILE_COUNT: usize = 8;
const FILE_SIZE_BYTES: usize = 64 << 10;

/// Returns whether `error` is a disk store's failure for lack of space, inodes or quota.
pub fn is_out_of_space(error: &Error) -> bool {
    std::iter::successors(error.source(), |&cause| cause.source())
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(is_disk_full)
}

fn is_disk_full(cause: &io::Error) -> bool {
    matches!(
        cause.kind(),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded
    )
}

fn resolve_file(root: &Arc<Path>, index: usize) -> DiskPath {
    DiskPath {
        root: root.clone(),
        path: root.join(format!("{RESERVE_DIRECTORY}/{index:02}")),
    }
}

/// Creates the files of the reserve that are missing or incomplete.
pub(super) fn refill_reserve(root: &Arc<Path>) -> io::Result<()> {
    for index in 0..FILE_COUNT {
        let file = resolve_file(root, index);
        if fs::metadata(&file.path).is_ok_and(|metadata| metadata.len() == FILE_SIZE_BYTES as u64) {
            continue;
        }
        // A file system that compresses or deduplicates must still allocate the space.
        let content: Vec<u8> = std::iter::repeat_with(|| uuid::Uuid::new_v4().into_bytes())
            .flatten()
            .take(FILE_SIZE_BYTES)
            .collect();
        file.write_unsynced(&content)?;
    }
    Ok(())
}

/// Calls `write`, and repeats it after deleting a file of the reserve for as long as the disk is full.
pub(super) fn write_with_reserve<T>(
    root: &Arc<Path>,
    share: ReserveShare,
    mut write: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let first_index = match share {
        ReserveShare::Half => FILE_COUNT / 2,
        ReserveShare::All => 0,
    };
    let mut indexes = (first_index..FILE_COUNT).rev();
    let delete_file = |index| fs::remove_file(resolve_file(root, index).path).is_ok();
    loop {
        match write() {
            Err(cause) if is_disk_full(&cause) && indexes.any(delete_file) => {}
            result => return result,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn write_spends_no_more_than_it_needs_or_its_share() {
        let directory = tempfile::tempdir().unwrap();
        let root: Arc<Path> = directory.path().into();
        let count_files = || fs::read_dir(root.join(RESERVE_DIRECTORY)).unwrap().count();
        for (share, error_kind, fitting_file_count, expected_file_count) in [
            (ReserveShare::All, ErrorKind::StorageFull, 8, 8),
            (ReserveShare::All, ErrorKind::PermissionDenied, 0, 8),
            (ReserveShare::Half, ErrorKind::QuotaExceeded, 6, 6),
            (ReserveShare::Half, ErrorKind::StorageFull, 3, 4),
            (ReserveShare::All, ErrorKind::StorageFull, 3, 3),
        ] {
            refill_reserve(&root).unwrap();
            let result = write_with_reserve(&root, share, || {
                if count_files() > fitting_file_count {
                    return Err(error_kind.into());
                }
                Ok(())
            });
            assert_eq!(count_files(), expected_file_count);
            assert_eq!(result.is_ok(), fitting_file_count == expected_file_count);
        }
    }

    #[test]
    fn lack_of_space_is_distinguished_from_other_failures() {
        let build_error = |kind: ErrorKind| Error::io("path", kind.into()).with_context("context");
        assert!(is_out_of_space(&build_error(ErrorKind::StorageFull)));
        assert!(!is_out_of_space(&build_error(
            ErrorKind::ReadOnlyFilesystem
        )));
    }
}
