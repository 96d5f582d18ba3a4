//! Long-running calls that stream their progress: checking tables, and moving one to another store.

use std::sync::Arc;

use tunnel_jobs::Job;
use tunnel_proto::v1::{self, MoveState};
use tunnel_runtime::progress::{Progress, ProgressEvent, ProgressUnit};
use tunnel_types::{Result, Target, bail};

use crate::transport::{Stub, Transport};

/// Options for [`Client::check`](crate::Client::check).
#[derive(Clone, Copy, Debug, Default)]
pub struct CheckOptions {
    /// The version whose files to check. Defaults to the latest.
    pub version: Option<u64>,
    /// Also reads every row, and verifies each checksum and statistic.
    pub read_data: bool,
}

impl CheckOptions {
    /// Checks the options for a check of `target`, or of all tables.
    ///
    /// # Errors
    ///
    /// `Invalid` if `version` is set and there is no `target`.
    pub fn validate(&self, target: Option<&Target>) -> Result<()> {
        if self.version.is_some() && target.is_none() {
            bail!(
                Invalid,
                "`version` applies to one table; name the table to check"
            );
        }
        Ok(())
    }
}

/// Converts the running totals in a server's replies to progress events.
struct ProgressTracker<'a> {
    progress: &'a Progress,
    last_completed_bytes: Option<u64>,
}

impl<'a> ProgressTracker<'a> {
    fn new(progress: &'a Progress) -> Self {
        Self {
            progress,
            last_completed_bytes: None,
        }
    }

    /// A lower `completed_bytes` than before means another table or a retry, and restarts the progress.
    fn update_totals(&mut self, completed_bytes: u64, total_bytes: u64) {
        let previous_bytes = self
            .last_completed_bytes
            .replace(completed_bytes)
            .filter(|&previous_bytes| previous_bytes <= completed_bytes);
        self.progress.send(match previous_bytes {
            Some(_) => ProgressEvent::Estimated(total_bytes),
            None => ProgressEvent::Started(ProgressUnit::Bytes, Some(total_bytes)),
        });
        self.progress.send(ProgressEvent::Advanced(
            completed_bytes - previous_bytes.unwrap_or(0),
        ));
    }
}

/// Returns each table's last reply, with the problems of all its replies.
pub(crate) async fn check_tables(
    transport: &Arc<Transport>,
    target: Option<&Target>,
    options: CheckOptions,
    job: &Job,
) -> Result<Vec<v1::Checked>> {
    options.validate(target)?;
    let request = v1::CheckRequest {
        target: target.map(Into::into),
        version: options.version,
        read_data: options.read_data,
    };
    let mut tracker = ProgressTracker::new(&job.progress);
    let fold_reply = |tables: &mut Vec<v1::Checked>, mut reply: v1::Checked| {
        tracker.update_totals(reply.bytes_checked, reply.bytes);
        if let Some(previous_reply) = tables.pop_if(|last_reply| !last_reply.done) {
            reply.problems.splice(..0, previous_reply.problems);
        }
        tables.push(reply);
        // A retry checks everything again, so no reply is lasting progress.
        false
    };
    let send = async |mut stub: Stub, request| stub.check(request).await;
    let tables = job
        .run_until_cancelled(transport.fold_stream_with_retry(request, send, fold_reply))
        .await?;
    if let Some(last_reply) = tables.last().filter(|last_reply| !last_reply.done) {
        bail!(
            Unavailable,
            "the check of {} ended before its last reply; run it again",
            last_reply.table
        );
    }
    Ok(tables)
}

/// Returns the reply that reports the switch to the new store.
pub(crate) async fn move_table(
    transport: &Arc<Transport>,
    request: v1::MoveTableRequest,
    job: &Job,
) -> Result<v1::Move> {
    let mut tracker = ProgressTracker::new(&job.progress);
    let mut max_copied_file_count = 0;
    let fold_reply = |last_reply: &mut v1::Move, reply: v1::Move| {
        tracker.update_totals(reply.bytes_copied, reply.bytes);
        let has_advanced = reply.files_copied > max_copied_file_count;
        max_copied_file_count = max_copied_file_count.max(reply.files_copied);
        *last_reply = reply;
        has_advanced
    };
    let send = async |mut stub: Stub, request| stub.move_table(request).await;
    let last_reply = job
        .run_until_cancelled(transport.fold_stream_with_retry(request, send, fold_reply))
        .await?;
    match last_reply.state() {
        MoveState::Switched => Ok(last_reply),
        MoveState::Copying | MoveState::Cancelled => {
            bail!(
                Unavailable,
                "the move ended before the table switched stores; run it again"
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_requires_a_table() {
        let options = CheckOptions {
            version: Some(1),
            read_data: false,
        };
        assert!(
            options
                .validate(None)
                .unwrap_err()
                .message()
                .contains("`version`")
        );
        options.validate(Some(&"t".parse().unwrap())).unwrap();
    }
}
