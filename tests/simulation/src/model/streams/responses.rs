//! Checks what clients observed against the table's versions.

use std::collections::BTreeMap;
use std::ops::Range;

use tunnel_types::{Result, bail};

use super::channels::get_channel_state;
use crate::history::TableVersion;
use crate::stream_history::{
    ChannelState, EventRow, FenceKind, Period, StreamHistory, WriteId, WriteOrigin,
};

/// Returns the versions that were the latest at some time in `period`.
fn find_versions_in_period(versions: &[TableVersion<EventRow>], period: &Period) -> Range<usize> {
    let earlier_count =
        versions.partition_point(|version| version.committed_at_millis < *period.start());
    let end = versions.partition_point(|version| version.committed_at_millis <= *period.end());
    earlier_count.saturating_sub(1)..end
}

/// Checks that each acknowledged write was in the table before its response, in the stated version.
pub(super) fn check_acknowledgements(
    history: &StreamHistory,
    versions: &[TableVersion<EventRow>],
    commit_versions: &BTreeMap<WriteId, Vec<usize>>,
) -> Result<()> {
    for response in &history.acknowledgements {
        let write_id = response.write_id;
        let version = response.version as usize;
        let write_versions = commit_versions.get(&write_id).cloned().unwrap_or_default();
        let period_versions = find_versions_in_period(versions, &response.period);
        let is_expected_version = match history.writes[&write_id].origin {
            WriteOrigin::Append(_) | WriteOrigin::Flush => {
                write_versions.iter().any(|&added| added <= version)
            }
            WriteOrigin::Upload { .. } => write_versions.contains(&version),
        };
        let was_visible = versions[period_versions.clone()]
            .iter()
            .any(|version| version.rows.iter().any(|row| row.write_id == write_id));
        if !is_expected_version || !was_visible || version >= period_versions.end {
            bail!(
                Damaged,
                "write {write_id} was acknowledged as version {version} during the versions {period_versions:?}, but was committed in {write_versions:?}"
            );
        }
    }
    Ok(())
}

/// Checks the offset with which each stream was opened, and that each conflict has a cause.
pub(super) fn check_opened_streams(
    history: &StreamHistory,
    versions: &[TableVersion<EventRow>],
) -> Result<()> {
    for (index, stream) in history.streams.iter().enumerate() {
        let is_expected_state = match stream.channel {
            Some(channel) => {
                find_versions_in_period(versions, &stream.open_period).any(|version| {
                    get_channel_state(history, version, channel) == stream.initial_state
                })
            }
            None => stream.initial_state == ChannelState::default(),
        };
        if !is_expected_state {
            bail!(
                Damaged,
                "stream {index} was opened at {:?}, which its channel was not at during the request",
                stream.initial_state
            );
        }
        // Resuming a stream after a schema change needs the log entry that has its columns.
        let may_lack_schema = history.has_added_column && history.has_log_cleanup;
        if let Some(fenced_at_millis) = stream.fenced_at_millis
            && !may_lack_schema
            && !has_retried_open(history, index, fenced_at_millis)
            && !has_fence_request(history, index, fenced_at_millis)
        {
            bail!(Damaged, "stream {index} was fenced without cause");
        }
    }
    Ok(())
}

/// Returns whether a delayed attempt to open its channel can have fenced a stream by `fenced_at_millis`.
fn has_retried_open(history: &StreamHistory, index: usize, fenced_at_millis: i64) -> bool {
    let channel = history.streams[index].channel;
    history.streams.iter().any(|stream| {
        stream.is_open_retried
            && channel.is_some()
            && stream.channel == channel
            && *stream.open_period.start() <= fenced_at_millis
    })
}

/// Returns whether another client's request can have fenced a stream by `fenced_at_millis`.
fn has_fence_request(history: &StreamHistory, index: usize, fenced_at_millis: i64) -> bool {
    let stream = &history.streams[index];
    let requests = history.fence_requests.iter().filter(|request| {
        request.period.end() >= stream.open_period.start()
            && *request.period.start() <= fenced_at_millis
    });
    requests.map(|request| request.kind).any(|kind| match kind {
        FenceKind::OpenChannel { stream_index, .. } if stream_index == Some(index) => false,
        FenceKind::OpenChannel { .. } | FenceKind::DropChannel(_) => {
            kind.get_channel() == stream.channel
        }
        FenceKind::Restore => true,
    })
}
