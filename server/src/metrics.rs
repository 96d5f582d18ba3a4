//! Prometheus metrics, and the log line that ends each call.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use tunnel_runtime::MemoryPool;
use tunnel_types::{Error, ErrorKind, Result};

/// The upper bounds of the latency buckets. A block or range stream can last for minutes.
const LATENCY_BUCKET_SECONDS: [f64; 16] = [
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0,
];

/// The `method` and `outcome` labels.
type CallLabels = [(&'static str, &'static str); 2];

/// The values that other components own, which are sampled on each scrape.
pub(crate) struct SampledMetrics {
    pub(crate) reserved_bytes: usize,
    pub(crate) open_stream_count: usize,
    pub(crate) commit_conflict_count: u64,
}

/// A replica's metrics. Their names and labels are a released interface.
pub(crate) struct Metrics {
    pub(crate) rows_written: Counter,
    pub(crate) bytes_written: Counter,
    pub(crate) rows_read: Counter,
    pub(crate) bytes_read: Counter,
    pub(crate) compacted_files: Counter,
    pub(crate) expired_log_files: Counter,
    pub(crate) maintenance_failures: Counter,
    pub(crate) discarded_records: Counter,
    commit_conflicts: Counter,
    call_seconds: Family<CallLabels, Histogram>,
    reserved_bytes: Gauge,
    open_streams: Gauge,
    /// The pools of front ends in other crates, which `sample_metrics` does not include.
    pub(crate) frontend_memory_pools: Mutex<Vec<Arc<MemoryPool>>>,
    registry: Registry,
    sample_metrics: Box<dyn Fn() -> SampledMetrics + Send + Sync>,
}

impl Metrics {
    /// Registers every metric. `sample_metrics` is called on each scrape.
    pub(crate) fn new(sample_metrics: impl Fn() -> SampledMetrics + Send + Sync + 'static) -> Self {
        let mut metrics = Self {
            rows_written: Counter::default(),
            bytes_written: Counter::default(),
            rows_read: Counter::default(),
            bytes_read: Counter::default(),
            compacted_files: Counter::default(),
            expired_log_files: Counter::default(),
            maintenance_failures: Counter::default(),
            discarded_records: Counter::default(),
            commit_conflicts: Counter::default(),
            call_seconds: Family::new_with_constructor(|| Histogram::new(LATENCY_BUCKET_SECONDS)),
            reserved_bytes: Gauge::default(),
            open_streams: Gauge::default(),
            frontend_memory_pools: Mutex::default(),
            registry: Registry::with_prefix("tunnel"),
            sample_metrics: Box::new(sample_metrics),
        };
        metrics.registry.register(
            "call_seconds",
            "Call latency, by method and by outcome: \"ok\" or the error kind",
            metrics.call_seconds.clone(),
        );
        // The encoder appends `_total` to the name of a counter.
        for (name, help, counter) in [
            (
                "rows_written",
                "Rows received in blocks and appends",
                &metrics.rows_written,
            ),
            (
                "bytes_written",
                "Bytes of batches received",
                &metrics.bytes_written,
            ),
            ("rows_read", "Rows sent in ranges", &metrics.rows_read),
            ("bytes_read", "Bytes of ranges read", &metrics.bytes_read),
            (
                "compacted_files",
                "Data files that background compaction replaced",
                &metrics.compacted_files,
            ),
            (
                "expired_log_files",
                "Log files that background cleanup deleted",
                &metrics.expired_log_files,
            ),
            (
                "maintenance_failures",
                "Background compactions and log cleanups that failed",
                &metrics.maintenance_failures,
            ),
            (
                "http_discarded_records",
                "Bad records that committed HTTP uploads discarded",
                &metrics.discarded_records,
            ),
            (
                "commit_races",
                "Log entries that another writer created first",
                &metrics.commit_conflicts,
            ),
        ] {
            metrics.registry.register(name, help, counter.clone());
        }
        for (name, help, gauge) in [
            (
                "budget_bytes",
                "Bytes reserved in the memory pools",
                &metrics.reserved_bytes,
            ),
            (
                "streams",
                "Open block and range streams",
                &metrics.open_streams,
            ),
        ] {
            metrics.registry.register(name, help, gauge.clone());
        }
        metrics
    }

    /// Logs a finished call, and records its latency.
    pub(crate) fn record_call<T>(
        &self,
        method: &'static str,
        result: &Result<T>,
        duration: Duration,
    ) {
        let outcome = match result {
            Ok(_) => {
                tracing::debug!(milliseconds = duration.as_millis() as u64, "call succeeded");
                "ok"
            }
            Err(error) => {
                log_call_error(error);
                error.kind().name()
            }
        };
        self.call_seconds
            .get_or_create(&[("method", method), ("outcome", outcome)])
            .observe(duration.as_secs_f64());
    }

    /// Returns all metrics in the Prometheus text format, version 0.0.4.
    pub(crate) fn encode_text(&self) -> String {
        let sample = (self.sample_metrics)();
        let frontend_pools = self.frontend_memory_pools.lock().clone();
        let frontend_bytes: usize = frontend_pools
            .iter()
            .map(|pool| pool.reserved_bytes())
            .sum();
        self.reserved_bytes
            .set((sample.reserved_bytes + frontend_bytes) as i64);
        self.open_streams.set(sample.open_stream_count as i64);
        // Concurrent scrapes must not move a counter backward.
        self.commit_conflicts
            .inner()
            .fetch_max(sample.commit_conflict_count, Relaxed);
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.registry)
            .expect("writing to a String cannot fail");
        text
    }
}

fn log_call_error(error: &Error) {
    let kind = error.kind();
    let is_server_fault = matches!(
        kind,
        ErrorKind::Internal | ErrorKind::Damaged | ErrorKind::Storage | ErrorKind::Unavailable
    );
    if is_server_fault {
        tracing::error!(kind = kind.name(), error = error.message());
    } else {
        // The message is omitted because it may quote a user's data.
        tracing::info!(kind = kind.name(), "call rejected");
    }
}

#[cfg(test)]
mod tests {
    use tunnel_types::error;

    use super::*;

    #[test]
    fn released_names_and_latency_buckets_are_exported() {
        let metrics = Metrics::new(|| SampledMetrics {
            reserved_bytes: 2048,
            open_stream_count: 1,
            commit_conflict_count: 6,
        });
        metrics.rows_written.inc_by(2);
        metrics.bytes_written.inc_by(3);
        metrics.rows_read.inc_by(4);
        metrics.bytes_read.inc_by(5);
        metrics.record_call("Commit", &Ok(()), Duration::from_millis(250));
        metrics.record_call::<()>(
            "Abort",
            &Err(error!(NotFound, "no session")),
            Duration::ZERO,
        );

        let text = metrics.encode_text();
        for expected in [
            "# TYPE tunnel_rows_written_total counter",
            "tunnel_rows_written_total 2",
            "tunnel_bytes_written_total 3",
            "tunnel_rows_read_total 4",
            "tunnel_bytes_read_total 5",
            "tunnel_commit_races_total 6",
            "tunnel_budget_bytes 2048",
            "tunnel_streams 1",
            "# TYPE tunnel_call_seconds histogram",
            r#"tunnel_call_seconds_count{method="Commit",outcome="ok"} 1"#,
            r#"tunnel_call_seconds_sum{method="Commit",outcome="ok"} 0.25"#,
            r#"tunnel_call_seconds_count{method="Abort",outcome="not-found"} 1"#,
        ] {
            assert!(
                text.lines().any(|line| line == expected),
                "no {expected} in:\n{text}"
            );
        }
        let has_bucket = |bound: &str, count: &str| {
            text.lines().any(|line| {
                line.starts_with("tunnel_call_seconds_bucket")
                    && line.contains("Commit")
                    && line.contains(bound)
                    && line.ends_with(count)
            })
        };
        assert!(has_bucket(r#"le="0.1""#, " 0"), "{text}");
        assert!(has_bucket(r#"le="0.25""#, " 1"), "{text}");
    }
}
