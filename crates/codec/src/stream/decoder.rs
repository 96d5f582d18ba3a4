//! Reassembles batches from messages, and verifies their checksums.

use std::fmt::Display;

use bytes::Bytes;
use tunnel_types::{Result, bail};

use super::checksum::{StreamChecksum, Trailer, compute_row_group_crc};
use super::message::{
    MIN_ZERO_COPY_CHUNK_BYTES, RowGroupHeader, StreamMessage, validate_batch_size,
};
use crate::chunk::Chunk;
use crate::encoded_batch::{EncodedBatch, PlainBatch};
use crate::row_group::RowGroup;

/// The result of decoding one message.
#[derive(Debug)]
pub enum DecodeEvent {
    /// The message did not complete a batch.
    Pending,
    /// A batch is complete, and its checksums match. Its content is not yet verified.
    Batch(EncodedBatch),
    /// The stream has ended with a trailer that matches all of its batches.
    End(Trailer),
}

/// Reassembles the batches of one stream.
#[derive(Default)]
pub struct StreamDecoder {
    checksum: StreamChecksum,
    /// The number of batches begun. Error messages number batches from 1.
    batch_count: u64,
    partial_row_group: Option<PartialRowGroup>,
}

impl StreamDecoder {
    /// Returns whether a row group's header has arrived, but not all of its chunk data.
    pub fn has_partial_row_group(&self) -> bool {
        self.partial_row_group.is_some()
    }

    /// Decodes the next message. The decoder must not be used after an error.
    ///
    /// # Errors
    ///
    /// `Checksum` if a CRC, the trailer's row count or the amount of chunk data does not match.
    /// `Limit` if a batch is too large. `BadData` if a row group has no rows.
    pub fn push(&mut self, message: StreamMessage) -> Result<DecodeEvent> {
        match (message, &mut self.partial_row_group) {
            (StreamMessage::PlainBatch { batch, crc }, None) => self.accept_plain_batch(batch, crc),
            (StreamMessage::RowGroupHeader(header), None) => {
                self.begin_row_group(header)?;
                self.finish_row_group_if_complete()
            }
            (StreamMessage::ChunkData(data), Some(partial))
                if data.len() <= partial.missing_bytes =>
            {
                partial.append(data);
                self.finish_row_group_if_complete()
            }
            (StreamMessage::ChunkData(data), None) if data.is_empty() => Ok(DecodeEvent::Pending),
            (StreamMessage::Trailer(trailer), None) => self.verify_trailer(trailer),
            (StreamMessage::ChunkData(_), _) => bail!(
                Checksum,
                "batch {} has more chunk data than it declares; send the stream again",
                self.batch_count
            ),
            (_, Some(partial)) => bail!(
                Checksum,
                "batch {} has less chunk data than it declares ({} bytes are missing); send the stream again",
                self.batch_count,
                partial.missing_bytes
            ),
        }
    }

    /// Like [`Self::push`], for a row group whose chunks do not arrive as messages. `read_chunk` gets
    /// the index and the size of each, once the header is validated.
    ///
    /// # Errors
    ///
    /// Those of [`Self::push`] and of `read_chunk`.
    pub fn read_row_group(
        &mut self,
        header: RowGroupHeader,
        mut read_chunk: impl FnMut(usize, usize) -> Result<Bytes>,
    ) -> Result<DecodeEvent> {
        let event = self.push(StreamMessage::RowGroupHeader(header))?;
        let Some(partial) = &mut self.partial_row_group else {
            return Ok(event);
        };
        let chunks = partial.header.chunks.iter().enumerate();
        partial.complete_chunks = chunks
            .map(|(index, chunk)| read_chunk(index, chunk.size_bytes as usize))
            .collect::<Result<_>>()?;
        partial.missing_bytes = 0;
        self.finish_row_group_if_complete()
    }

    fn record_batch_checksum(&mut self, row_count: usize, crc: u32) {
        self.checksum.add_batch(row_count as u64, crc);
        self.batch_count += 1;
    }

    fn accept_plain_batch(&mut self, batch: PlainBatch, crc: u32) -> Result<DecodeEvent> {
        validate_batch_size(batch.row_count, batch.data.len() as u64)?;
        self.record_batch_checksum(batch.row_count, crc);
        let actual_crc = crc32fast::hash(&batch.data);
        verify_crc(format_args!("batch {}", self.batch_count), crc, actual_crc)?;
        Ok(DecodeEvent::Batch(EncodedBatch::Plain(batch)))
    }

    fn begin_row_group(&mut self, header: RowGroupHeader) -> Result<()> {
        let size_bytes = header.validate_size()?;
        self.record_batch_checksum(header.row_count, header.crc);
        let subject = format_args!("batch {}", self.batch_count);
        if header.row_count == 0 {
            bail!(BadData, "{subject} is a row group with no rows; omit it");
        }
        let chunk_crcs = header.chunks.iter().map(|chunk| chunk.crc);
        let actual_crc = compute_row_group_crc(chunk_crcs, &header.partition_values);
        verify_crc(subject, header.crc, actual_crc)?;
        let partial = self.partial_row_group.insert(PartialRowGroup {
            header,
            missing_bytes: size_bytes,
            complete_chunks: Vec::new(),
            partial_chunk: Vec::new(),
        });
        // Completes any leading chunks of size 0.
        partial.append(Bytes::new());
        Ok(())
    }

    fn finish_row_group_if_complete(&mut self) -> Result<DecodeEvent> {
        let is_complete = |partial: &mut PartialRowGroup| partial.missing_bytes == 0;
        let Some(partial) = self.partial_row_group.take_if(is_complete) else {
            return Ok(DecodeEvent::Pending);
        };
        let header = partial.header;
        let mut chunks = Vec::with_capacity(header.chunks.len());
        for (chunk_header, data) in header.chunks.into_iter().zip(partial.complete_chunks) {
            let mut chunk = Chunk::new(chunk_header.codec, data);
            verify_crc(
                format_args!("chunk {} of batch {}", chunks.len(), self.batch_count),
                chunk_header.crc,
                chunk.crc,
            )?;
            chunk.statistics = chunk_header.statistics;
            chunks.push(chunk);
        }
        Ok(DecodeEvent::Batch(EncodedBatch::RowGroup(RowGroup {
            row_count: header.row_count,
            partition_values: header.partition_values,
            chunks,
        })))
    }

    fn verify_trailer(&self, declared: Trailer) -> Result<DecodeEvent> {
        let actual = self.checksum.trailer();
        if declared.row_count != actual.row_count {
            bail!(
                Checksum,
                "the trailer counts {} rows, but the batches have {}; send the stream again",
                declared.row_count,
                actual.row_count
            );
        }
        verify_crc("the trailer", declared.crc, actual.crc)?;
        Ok(DecodeEvent::End(actual))
    }
}

fn verify_crc(subject: impl Display, declared_crc: u32, actual_crc: u32) -> Result<()> {
    if declared_crc != actual_crc {
        bail!(
            Checksum,
            "{subject} declares the CRC {declared_crc:08x}, but the received data has {actual_crc:08x}; send the stream again"
        );
    }
    Ok(())
}

/// A row group whose chunk data is still arriving.
struct PartialRowGroup {
    header: RowGroupHeader,
    missing_bytes: usize,
    complete_chunks: Vec<Bytes>,
    /// The bytes received so far of the next chunk.
    partial_chunk: Vec<u8>,
}

impl PartialRowGroup {
    /// Distributes `data`, which is at most `missing_bytes` long, among the next chunks.
    fn append(&mut self, mut data: Bytes) {
        let message_bytes = data.len();
        self.missing_bytes -= message_bytes;
        while let Some(chunk_header) = self.header.chunks.get(self.complete_chunks.len()) {
            let chunk_bytes = chunk_header.size_bytes as usize;
            // A large chunk that is exactly one message is not copied. Any other chunk is, because a
            // slice would keep the whole receive buffer in memory.
            let is_whole_message = self.partial_chunk.is_empty()
                && message_bytes == chunk_bytes
                && data.len() == chunk_bytes;
            if is_whole_message && chunk_bytes >= MIN_ZERO_COPY_CHUNK_BYTES {
                self.complete_chunks.push(std::mem::take(&mut data));
                continue;
            }
            let needed_bytes = chunk_bytes - self.partial_chunk.len();
            if data.is_empty() && needed_bytes > 0 {
                return;
            }
            self.partial_chunk.reserve_exact(needed_bytes);
            let chunk_data = data.split_to(data.len().min(needed_bytes));
            self.partial_chunk.extend_from_slice(&chunk_data);
            if self.partial_chunk.len() == chunk_bytes {
                let chunk = std::mem::take(&mut self.partial_chunk);
                self.complete_chunks.push(chunk.into());
            }
        }
    }
}
