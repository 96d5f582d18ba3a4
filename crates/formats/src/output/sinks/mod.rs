//! The built-in sinks, and the choice among them by path.

mod blocking_writer;
mod local;
mod s3;
mod stream;

use std::path::Path;

use tunnel_types::{Error, Result, bail};

use super::sink::Sink;
use local::LocalSink;
use s3::S3Sink;
use stream::StreamSink;

/// Returns the sink for a file, a directory, a pipe, an `s3://` URL, or `-` for standard output.
///
/// # Errors
///
/// `Invalid` if `path` is empty or an unsupported URL, and `Storage` if it cannot be resolved.
pub async fn open_sink(path: &Path) -> Result<Box<dyn Sink>> {
    let path_text = path.to_string_lossy();
    if path_text.starts_with("s3://") {
        return Ok(Box::new(S3Sink::connect(&path_text).await?));
    }
    if path_text == "-" || path_text == "/dev/stdout" {
        return Ok(Box::new(StreamSink::Stdout));
    }
    // The path is not quoted, since a URL may contain credentials.
    if path_text.is_empty() || path_text.contains("://") {
        bail!(
            Invalid,
            "the output path is empty or an unsupported URL; expected a file, a directory, an s3:// URL or -"
        );
    }
    let to_error = |cause| Error::io(&path_text, cause);
    Ok(match path.metadata() {
        Ok(metadata) if !metadata.is_file() && !metadata.is_dir() => {
            Box::new(StreamSink::Pipe(path.into()))
        }
        Ok(metadata) => {
            // Resolve symbolic links, so that the final rename replaces the target and not the link.
            let resolved_path = path.canonicalize().map_err(to_error)?;
            Box::new(LocalSink::new(resolved_path, metadata.is_dir()))
        }
        Err(_) => {
            let absolute_path = std::path::absolute(path).map_err(to_error)?;
            Box::new(LocalSink::new(absolute_path, path_text.ends_with('/')))
        }
    })
}
