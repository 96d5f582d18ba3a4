//! Reads a data file's Parquet footer, and verifies it against the file's `add` action.

use bytes::{Buf, Bytes};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use tunnel_codec::PARQUET_MAGIC;
use tunnel_runtime::cpu;
use tunnel_store::Store;
use tunnel_types::{Result, bail};

use crate::delta::actions::{Add, StringMap};

/// The key in `add.tags` whose value is made by [`format_footer_tag`].
pub(super) const FOOTER_TAG_KEY: &str = "tunnel.footer";
/// A footer ends with the 4-byte length of its metadata, and [`PARQUET_MAGIC`].
const TRAILER_BYTES: usize = 8;

/// Returns the footer's length, and a CRC of the footer and the file's partition values.
pub(super) fn format_footer_tag(footer: &[u8], partition_values: &StringMap) -> String {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(footer);
    for value in partition_values.values().flatten() {
        hasher.update(value.as_bytes());
        hasher.update(&[0xff]);
    }
    format!("{}:{:08x}", footer.len(), hasher.finalize())
}

/// Returns the result of [`format_footer_tag`] that the log has, if Tunnel wrote the file.
pub(crate) fn get_footer_tag(file: &Add) -> Option<&str> {
    file.tags.as_ref()?.get(FOOTER_TAG_KEY)?.as_deref()
}

/// Sends no request if `content` has the whole file, one if `file` has a footer tag, and otherwise two.
pub(super) async fn read_footer(
    store: &dyn Store,
    key: &str,
    file: &Add,
    content: Option<&Bytes>,
) -> Result<ParquetMetaData> {
    let read_suffix = |length: u64| async move {
        let start = file.size.saturating_sub(length);
        match content {
            Some(content) => Ok(content.slice(start as usize..)),
            None => store.get_range(key, start..file.size).await,
        }
    };
    let expected_tag = get_footer_tag(file);
    let footer_bytes = match expected_tag.and_then(|tag| tag.split_once(':')?.0.parse().ok()) {
        Some(length) => length,
        None => {
            let mut trailer = read_suffix(TRAILER_BYTES as u64).await?;
            TRAILER_BYTES as u64 + u64::from(trailer.try_get_u32_le().unwrap_or(0))
        }
    };
    let footer = read_suffix(footer_bytes).await?;
    if let Some(expected_tag) = expected_tag {
        let actual_tag = format_footer_tag(&footer, &file.partition_values);
        if actual_tag != expected_tag {
            bail!(
                Damaged,
                "its footer does not match its checksum in the log: {actual_tag}, expected {}",
                expected_tag.escape_debug()
            );
        }
    }
    if footer.len() < TRAILER_BYTES || !footer.ends_with(PARQUET_MAGIC) {
        bail!(Damaged, "it does not end with the Parquet magic number");
    }
    let encoded_metadata = footer.slice(..footer.len() - TRAILER_BYTES);
    let metadata =
        cpu::spawn(move || Ok(ParquetMetaDataReader::decode_metadata(&encoded_metadata)?)).await?;
    verify_row_count(&metadata, file)?;
    Ok(metadata)
}

fn verify_row_count(metadata: &ParquetMetaData, file: &Add) -> Result<()> {
    let footer_row_count = metadata
        .row_groups()
        .iter()
        .try_fold(0_u64, |total, row_group| {
            total.checked_add(row_group.num_rows().try_into().ok()?)
        });
    let Some(footer_row_count) = footer_row_count else {
        bail!(
            Damaged,
            "the Parquet footer has a negative or overflowing row count"
        );
    };
    if let Some(log_row_count) = file.parse_row_count()
        && log_row_count != footer_row_count
    {
        bail!(
            Damaged,
            "row count mismatch: the Parquet footer has {footer_row_count} rows, but numRecords in the Delta log is {log_row_count}"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn footer_tag_format_is_stable() {
        let partition_values = [("a".into(), Some("eu".into())), ("b".into(), None)].into();
        assert_eq!(format_footer_tag(b"PAR1", &partition_values), "4:41af879a");
    }
}
