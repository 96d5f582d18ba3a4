//! Reads a row group from its data file, when the server is on this machine.
//!
//! That saves the server's read and the copies through the socket. The chunks are verified with the
//! same CRCs as those that arrive as messages.

use std::fs::File;
use std::io;
use std::path::Path;

use tunnel_codec::PARQUET_MAGIC;
use tunnel_codec::stream::{ChunkLocations, DecodeEvent, RowGroupHeader, StreamDecoder};
use tunnel_runtime::{read_exact_at, run_blocking};
use tunnel_types::{Error, Result, error};

/// Decodes the row group of `header`, whose chunks are at `locations`.
///
/// # Errors
///
/// Any if the file cannot be read, or does not have those chunks. `decoder` is then unusable.
pub(super) async fn read_local_row_group(
    decoder: &mut StreamDecoder,
    header: RowGroupHeader,
    locations: ChunkLocations,
) -> Result<DecodeEvent> {
    let mut owned_decoder = std::mem::take(decoder);
    let event;
    (*decoder, event) = run_blocking(move || {
        let ChunkLocations { path, offsets } = locations;
        let add_path = |cause| Error::io(&path, cause);
        let file = open_parquet_file(path.as_ref()).map_err(add_path)?;
        let event = owned_decoder.read_row_group(header, |index, size_bytes| {
            let &offset = offsets
                .get(index)
                .ok_or_else(|| error!(BadData, "chunk {index} has no offset"))?;
            read_exact_at(&file, offset, size_bytes).map_err(add_path)
        })?;
        Ok((owned_decoder, event))
    })
    .await?;
    Ok(event)
}

/// The server chose `path`, so it must not make the client read a pipe, or a file of another kind.
fn open_parquet_file(path: &Path) -> io::Result<File> {
    if path.metadata()?.is_file() {
        let file = File::open(path)?;
        if read_exact_at(&file, 0, PARQUET_MAGIC.len())? == PARQUET_MAGIC {
            return Ok(file);
        }
    }
    Err(io::Error::other("it is not a Parquet file"))
}

#[cfg(test)]
mod tests {
    use tunnel_codec::stream::ChunkHeader;
    use tunnel_codec::{CompressionCodec, EncodedBatch};

    use super::*;

    /// Reads one chunk, whose CRC is that of `rows`.
    async fn read_chunk(path: &Path, offsets: Vec<u64>) -> Result<DecodeEvent> {
        let chunk = ChunkHeader {
            codec: CompressionCodec::Uncompressed,
            size_bytes: 4,
            crc: crc32fast::hash(b"rows"),
            statistics: None,
        };
        let header = RowGroupHeader::new(1, Vec::new(), vec![chunk]);
        let mut decoder = StreamDecoder::default();
        let path = path.display().to_string();
        read_local_row_group(&mut decoder, header, ChunkLocations { path, offsets }).await
    }

    #[tokio::test]
    async fn only_a_parquet_file_with_the_declared_chunks_is_read() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("data.parquet");
        assert!(read_chunk(&path, vec![5]).await.is_err());
        assert!(read_chunk(directory.path(), vec![5]).await.is_err());

        std::fs::write(&path, "PAR1 rows").unwrap();
        let event = read_chunk(&path, vec![5]).await.unwrap();
        let DecodeEvent::Batch(EncodedBatch::RowGroup(row_group)) = event else {
            panic!("expected a row group");
        };
        assert_eq!(row_group.chunks[0].data, "rows");
        for offsets in [vec![], vec![4], vec![6], vec![u64::MAX]] {
            assert!(read_chunk(&path, offsets).await.is_err());
        }

        std::fs::write(&path, "text rows").unwrap();
        assert!(read_chunk(&path, vec![5]).await.is_err());
    }
}
