//! Runs the calls of a `std::io::Write` on the blocking thread pool.

use std::io::{self, Write};

use bytes::Bytes;
use tunnel_runtime::run_blocking;
use tunnel_types::{Error, Result, error};

pub(super) struct BlockingWriter<W> {
    /// The destination's name, for error messages.
    name: String,
    /// `None` after an operation has failed or was cancelled.
    inner: Option<W>,
}

impl<W: Write + Send + 'static> BlockingWriter<W> {
    pub(super) fn new(name: String, inner: W) -> Self {
        Self {
            name,
            inner: Some(inner),
        }
    }

    pub(super) async fn write_buffers(&mut self, buffers: Vec<Bytes>) -> Result<()> {
        self.run_operation(move |inner| {
            buffers
                .iter()
                .try_for_each(|buffer| inner.write_all(buffer))
        })
        .await
    }

    pub(super) async fn run_operation(
        &mut self,
        operation: impl FnOnce(&mut W) -> io::Result<()> + Send + 'static,
    ) -> Result<()> {
        let name = self.name.clone();
        let mut inner = self
            .inner
            .take()
            .ok_or_else(|| error!(Internal, "{name} was written to after a failure"))?;
        let inner = run_blocking(move || match operation(&mut inner) {
            Ok(()) => Ok(inner),
            Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => {
                Err(error!(PipeClosed, "{name} was closed").with_source(cause))
            }
            Err(cause) => Err(Error::io(name, cause)),
        })
        .await?;
        self.inner = Some(inner);
        Ok(())
    }

    pub(super) fn close(&mut self) {
        self.inner = None;
    }
}
