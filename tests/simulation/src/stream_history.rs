//! What the clients of a table that receives streams sent and observed.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// Identifies an append or an upload, and grows in the order in which they are generated.
pub(crate) type WriteId = i64;

/// A period of true time in milliseconds. That of a request with an unknown outcome never ends.
pub(crate) type Period = RangeInclusive<i64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct EventRow {
    /// Column `id`, which may be the primary key.
    pub(crate) key: i64,
    /// Column `w`.
    pub(crate) write_id: WriteId,
    /// Column `p`, which may be the partition column.
    pub(crate) partition: i64,
}

impl EventRow {
    /// Returns the value of the column `name`, or `None` if it is NULL.
    pub(crate) fn get_value(&self, name: &str) -> Option<i64> {
        match name {
            "id" => Some(self.key),
            "w" => Some(self.write_id),
            "p" => Some(self.partition),
            _ => None,
        }
    }

    /// Each write has one such row, which no upsert replaces. It shows which versions have the write.
    pub(crate) fn is_marker(&self) -> bool {
        self.key == self.write_id
    }
}

/// What a channel stores. The default is that of a new channel.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ChannelState {
    pub(crate) offset: u64,
    pub(crate) position: String,
}

pub(crate) type ChannelStates = BTreeMap<String, ChannelState>;

/// Rows that must be committed atomically.
pub(crate) struct WriteRecord {
    pub(crate) rows: Vec<EventRow>,
    pub(crate) origin: WriteOrigin,
}

pub(crate) enum WriteOrigin {
    Append(AppendRecord),
    /// Several uploads may send a labeled write.
    Upload {
        has_label: bool,
    },
    /// Its retries repeat a request id.
    Flush,
}

pub(crate) struct AppendRecord {
    /// An index into [`StreamHistory::streams`].
    pub(crate) stream_index: usize,
    /// The stream's previous append.
    pub(crate) previous_write_id: Option<WriteId>,
    pub(crate) start_offset: u64,
    pub(crate) end_offset: u64,
    pub(crate) position: Option<String>,
}

/// A stream that was opened.
pub(crate) struct StreamRecord {
    pub(crate) channel: Option<&'static str>,
    pub(crate) open_period: Period,
    /// If so, an earlier attempt may still open the channel at any later time.
    pub(crate) is_open_retried: bool,
    pub(crate) initial_state: ChannelState,
    /// When the writer reported a conflict.
    pub(crate) fenced_at_millis: Option<i64>,
}

/// A response which states that a write is committed.
pub(crate) struct Acknowledgement {
    pub(crate) write_id: WriteId,
    /// The version that added an upload, or one no earlier than that which added an append or a flush.
    pub(crate) version: u64,
    /// From the first request with the write until the response.
    pub(crate) period: Period,
}

/// A request that fences the writers which are open before it.
pub(crate) struct FenceRequest {
    pub(crate) kind: FenceKind,
    pub(crate) period: Period,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FenceKind {
    /// `stream_index` is `None` if the request failed.
    OpenChannel {
        channel: &'static str,
        stream_index: Option<usize>,
    },
    DropChannel(&'static str),
    Restore,
}

impl FenceKind {
    /// Returns `None` for a restore, which fences the writers of all channels.
    pub(crate) fn get_channel(self) -> Option<&'static str> {
        match self {
            Self::OpenChannel { channel, .. } | Self::DropChannel(channel) => Some(channel),
            Self::Restore => None,
        }
    }
}

#[derive(Default)]
pub(crate) struct StreamHistory {
    pub(crate) has_primary_key: bool,
    pub(crate) is_partitioned: bool,
    pub(crate) has_added_column: bool,
    pub(crate) has_log_cleanup: bool,
    pub(crate) writes: BTreeMap<WriteId, WriteRecord>,
    pub(crate) streams: Vec<StreamRecord>,
    pub(crate) acknowledgements: Vec<Acknowledgement>,
    pub(crate) fence_requests: Vec<FenceRequest>,
    /// The version and the rows of each download. The last is that of a cold reader at the end.
    pub(crate) downloads: Vec<(u64, Vec<EventRow>)>,
    /// The channels that each version lists.
    pub(crate) channels_by_version: Vec<ChannelStates>,
}
