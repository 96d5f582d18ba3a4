//! Blocks a Python thread on a future without holding the GIL, and keeps Ctrl-C working.

use std::pin::pin;
use std::time::Duration;

use futures::FutureExt;
use pyo3::prelude::*;
use tokio::runtime::Runtime;
use tunnel_runtime::PerProcess;
use tunnel_types::{Result, bail};

use crate::errors::to_py_err;

/// The interval at which a blocked call checks for signals and reports progress.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long cleanup may delay an exception, for example when the server is unreachable.
pub(crate) const CLEANUP_TIMEOUT: Duration = Duration::from_secs(3);

/// Returns this process's runtime. A forked child gets a new one.
pub(crate) fn get_runtime() -> &'static Runtime {
    static RUNTIME: PerProcess<Runtime> = PerProcess::new();
    RUNTIME.get_or_init(|| {
        Runtime::new().expect("cannot start a Tokio runtime: out of threads or file descriptors")
    })
}

/// Blocks on `future`. An exception from a signal handler drops it.
pub(crate) fn block_on<T: Send>(
    py: Python,
    future: impl Future<Output = Result<T>> + Send,
) -> PyResult<T> {
    // The SDK's futures are large, and a Python thread's stack may be small.
    block_on_with_callback(py, future.boxed(), || Ok(()))
}

/// Like [`block_on`], and calls `on_poll` periodically. An exception from it drops the future.
pub(crate) fn block_on_with_callback<T: Send>(
    py: Python,
    future: impl Future<Output = Result<T>> + Send,
    mut on_poll: impl FnMut() -> PyResult<()>,
) -> PyResult<T> {
    let mut future = pin!(future);
    loop {
        let poll = async { tokio::time::timeout(POLL_INTERVAL, future.as_mut()).await };
        if let Ok(result) = py.detach(|| get_runtime().block_on(poll)) {
            return result.map_err(to_py_err);
        }
        py.check_signals()?;
        on_poll()?;
    }
}

/// Fails with `Unavailable` if `future` takes longer than [`CLEANUP_TIMEOUT`].
pub(crate) async fn run_with_cleanup_timeout<T>(
    future: impl Future<Output = Result<T>>,
) -> Result<T> {
    match tokio::time::timeout(CLEANUP_TIMEOUT, future).await {
        Ok(result) => result,
        Err(_) => bail!(
            Unavailable,
            "the server did not respond within {CLEANUP_TIMEOUT:?}"
        ),
    }
}
