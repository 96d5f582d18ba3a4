//! Standard output, pipes and devices.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;

use async_trait::async_trait;
use bytes::Bytes;
use tunnel_store::Store;
use tunnel_types::{Error, Result, bail, escape_control_characters};

use super::blocking_writer::BlockingWriter;
use crate::output::sink::{Sink, SinkProperties, SinkWriter};

const STDOUT_NAME: &str = "standard output";

type ByteStream = Box<dyn Write + Send + Sync>;

pub(super) enum StreamSink {
    Stdout,
    /// A named pipe or a device.
    Pipe(PathBuf),
}

impl Sink for StreamSink {
    fn properties(&self) -> SinkProperties {
        SinkProperties {
            is_directory: false,
            is_stream: true,
            supports_append: false,
            max_open_files: 1,
        }
    }

    fn open_file(&self, _name: &str, _offset: u64) -> Result<Box<dyn SinkWriter>> {
        let writer = match self {
            Self::Stdout => BlockingWriter::new(STDOUT_NAME.into(), open_stdout()?),
            Self::Pipe(path) => {
                let file = File::options()
                    .write(true)
                    .open(path)
                    .map_err(|cause| Error::io(path.display(), cause))?;
                BlockingWriter::new(path.display().to_string(), Box::new(file) as ByteStream)
            }
        };
        Ok(Box::new(StreamWriter(writer)))
    }

    fn open_directory(&self) -> Result<Box<dyn Store>> {
        bail!(Internal, "a stream cannot be opened as a directory")
    }
}

fn open_stdout() -> Result<ByteStream> {
    if io::stdout().is_terminal() {
        return Ok(Box::new(TerminalWriter));
    }
    // Bypass `Stdout`, whose line buffering would scan every byte for a newline.
    let descriptor = io::stdout()
        .as_fd()
        .try_clone_to_owned()
        .map_err(|cause| Error::io(STDOUT_NAME, cause))?;
    Ok(Box::new(File::from(descriptor)))
}

struct StreamWriter(BlockingWriter<ByteStream>);

#[async_trait]
impl SinkWriter for StreamWriter {
    async fn write(&mut self, buffers: Vec<Bytes>) -> Result<()> {
        self.0.write_buffers(buffers).await
    }

    async fn finish(&mut self) -> Result<()> {
        self.0.close();
        Ok(())
    }
}

/// Escapes control characters other than newline and tab, which a terminal would interpret.
struct TerminalWriter;

impl Write for TerminalWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(bytes);
        let mut escaped_text = String::new();
        for field in text.split_inclusive(['\n', '\t']) {
            let content = field.trim_end_matches(['\n', '\t']);
            escaped_text.push_str(&escape_control_characters(content));
            escaped_text.push_str(&field[content.len()..]);
        }
        io::stdout().write_all(escaped_text.as_bytes())?;
        self.flush()?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}
