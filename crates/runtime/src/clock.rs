//! Conversion of system time to the timestamps that stored records use.

use std::time::{SystemTime, UNIX_EPOCH};

/// Returns `time` in milliseconds since the Unix epoch, or 0 if it precedes the epoch.
pub fn to_unix_millis(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH)
        .map_or(0, |elapsed| elapsed.as_millis() as i64)
}
