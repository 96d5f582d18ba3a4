//! The encoding of a log entry: one JSON action per line, with a CRC of the other lines in the first.

use tunnel_types::{Error, ErrorKind, Result, bail};

use super::actions::{Action, CommitInfo};

/// Returns the key of the entry for `version`, relative to the table's prefix.
pub fn format_entry_key(version: u64) -> String {
    format!("_delta_log/{version:020}.json")
}

/// Serializes an entry that starts with `commit_info`, and sets its CRC.
pub(crate) fn encode_entry(commit_info: &CommitInfo, actions: &[Action]) -> Result<Vec<u8>> {
    let body = serialize_actions(actions)?;
    let header = Action::from(CommitInfo {
        crc: Some(crc32fast::hash(&body)),
        ..commit_info.clone()
    });
    Ok([serialize_actions(&[header])?, body].concat())
}

/// Parses an entry, and verifies its CRC if it has one.
pub(super) fn decode_entry(entry: &[u8]) -> Result<Vec<Action>> {
    let actions = parse_actions(entry)?;
    let Some(header) = actions.first() else {
        bail!(Damaged, "it is empty; restore it from a backup");
    };
    if let Some(expected_crc) = header.commit_info.as_ref().and_then(|info| info.crc) {
        let body = entry.splitn(2, |&byte| byte == b'\n').nth(1);
        let actual_crc = crc32fast::hash(body.unwrap_or_default());
        if actual_crc != expected_crc {
            bail!(
                Damaged,
                "it does not match its checksum (CRC-32 {actual_crc}, expected {expected_crc}); restore it from a backup"
            );
        }
    }
    Ok(actions)
}

pub(super) fn parse_actions(json_lines: &[u8]) -> Result<Vec<Action>> {
    serde_json::Deserializer::from_slice(json_lines)
        .into_iter()
        .collect::<Result<_, _>>()
        .map_err(|cause| Error::from_source(ErrorKind::Damaged, "invalid action", cause))
}

fn serialize_actions(actions: &[Action]) -> Result<Vec<u8>> {
    let mut json_lines = Vec::new();
    for action in actions {
        serde_json::to_writer(&mut json_lines, action).map_err(|cause| {
            Error::from_source(ErrorKind::Internal, "cannot serialize a log action", cause)
        })?;
        json_lines.push(b'\n');
    }
    Ok(json_lines)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_fixtures::parse_action;

    const TXN_LINE: &str = "{\"txn\":{\"appId\":\"a\",\"version\":1,\"lastUpdated\":null}}\n";

    fn encode_txn_entry() -> String {
        let entry = encode_entry(&CommitInfo::default(), &[parse_action(TXN_LINE)]).unwrap();
        String::from_utf8(entry).unwrap()
    }

    #[test]
    fn first_line_has_the_crc_of_the_other_lines() {
        let crc = crc32fast::hash(TXN_LINE.as_bytes());
        let entry = encode_txn_entry();
        assert_eq!(
            entry,
            format!("{{\"commitInfo\":{{\"tunnelCrc32\":{crc}}}}}\n{TXN_LINE}")
        );
        assert_eq!(decode_entry(entry.as_bytes()).unwrap().len(), 2);
    }

    #[test]
    fn modified_truncated_or_empty_entry_is_damaged() {
        let entry = encode_txn_entry();
        let modified_entry = entry.replace("\"version\":1", "\"version\":2");
        let first_line = entry.lines().next().unwrap();
        for damaged_entry in [&modified_entry, first_line, &entry[..entry.len() - 3], ""] {
            let error = decode_entry(damaged_entry.as_bytes()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Damaged, "{damaged_entry}");
        }
    }

    #[test]
    fn entry_of_another_engine_needs_no_crc() {
        let entry = format!("{{\"commitInfo\":{{\"x\":[1]}}}}\n{{\"cdc\":{{}}}}\n{TXN_LINE}");
        assert_eq!(decode_entry(entry.as_bytes()).unwrap().len(), 3);
    }
}
