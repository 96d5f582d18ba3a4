//! Opens a key file and reads it on a dedicated thread.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use tokio::sync::oneshot;
use tunnel_runtime::cpu::catch_panic;
use tunnel_store::s3::Bucket;
use tunnel_types::{Error, ErrorKind, Result, format_name};

use super::download::{Downloader, InputFile};
use super::record_sink::RecordSink;
use super::{formats, inventory};
use crate::delete::batch::KeyBatcher;
use crate::delete::options::{KeyFile, KeyFormat};
use crate::delete::summary::SourcePosition;

const DEFAULT_KEY_COLUMN: &str = "key";

pub(super) async fn read_keys(
    batcher: KeyBatcher,
    bucket: Bucket,
    key_file: KeyFile,
    include_versions: bool,
    start: SourcePosition,
) -> Result<()> {
    let downloader = Downloader::new(bucket, &batcher.scope().bucket_name);
    let (result_sender, result_receiver) = oneshot::channel();
    // Unlike a blocking task, a thread that is blocked on a pipe does not delay runtime shutdown.
    std::thread::spawn(move || {
        let result = catch_panic(|| {
            let input = open_input(&key_file, &downloader)?;
            let sink = RecordSink::new(batcher, include_versions, input.fingerprint, start)?;
            parse_file(sink, input.file, &key_file, &downloader)
        });
        result_sender
            .send(result.map_err(|error| error.with_context(format_name(key_file.path.display()))))
    });
    result_receiver.await.map_err(|cause| {
        Error::from_source(ErrorKind::Internal, "the key file reader failed", cause)
    })?
}

fn open_input(key_file: &KeyFile, downloader: &Downloader) -> Result<InputFile> {
    let location = key_file.path.to_string_lossy();
    if location.starts_with("s3://") {
        return downloader.download_object(&location);
    }
    open_local_input(key_file)
        .map_err(|cause| Error::from_source(ErrorKind::NotFound, "cannot open the file", cause))
}

fn open_local_input(key_file: &KeyFile) -> io::Result<InputFile> {
    let file = if key_file.is_stdin() {
        File::from(io::stdin().as_fd().try_clone_to_owned()?)
    } else {
        File::open(&key_file.path)?
    };
    let metadata = file.metadata()?;
    // Journals store this text, so its format must not change.
    let fingerprint = if metadata.is_file() {
        format!(
            "{} {} {}.{}",
            metadata.ino(),
            metadata.len(),
            metadata.mtime(),
            metadata.mtime_nsec()
        )
    } else {
        String::new()
    };
    Ok(InputFile { file, fingerprint })
}

fn parse_file(
    mut sink: RecordSink,
    file: File,
    key_file: &KeyFile,
    downloader: &Downloader,
) -> Result<()> {
    let column = key_file.column.as_deref().unwrap_or(DEFAULT_KEY_COLUMN);
    match key_file.resolve_format() {
        KeyFormat::Lines => formats::read_delimited(&mut sink, &file, b'\n')?,
        KeyFormat::Nul => formats::read_delimited(&mut sink, &file, 0)?,
        KeyFormat::Csv => formats::read_csv(&mut sink, &file, column)?,
        KeyFormat::Parquet => formats::read_parquet(&mut sink, file, column)?,
        KeyFormat::Inventory => inventory::read_report(&mut sink, &file, downloader)?,
    }
    sink.finish()
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    fn fingerprint_format_is_stable() {
        let temp_file = tempfile::NamedTempFile::new().unwrap();
        let file = temp_file.as_file();
        file.set_len(3).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::new(5, 7000))
            .unwrap();
        let key_file = KeyFile {
            path: temp_file.path().into(),
            format: None,
            column: None,
        };
        let inode = file.metadata().unwrap().ino();
        let input = open_local_input(&key_file).unwrap();
        assert_eq!(input.fingerprint, format!("{inode} 3 5.7000"));
    }
}
