//! Decompresses a request that arrives in arbitrary slices, a bounded amount at a time.

use std::collections::VecDeque;
use std::io::{self, BufRead, Read};

use bytes::{Buf, Bytes};
use flate2::bufread::ZlibDecoder;
use tunnel_types::limits::MIB;
use tunnel_types::{Error, ErrorKind, Result, bail};

use super::name::ContentEncoding;
use super::zstd_context::ZstdContext;

/// More than the largest Snappy block, and than the smallest LZ4 block size, with their headers.
const MIN_LOOKAHEAD_BYTES: usize = MIB / 8;
/// More than the headers of an LZ4 frame and of its block.
const LZ4_HEADER_BYTES: usize = 64;
const LZ4_INDEPENDENT_BLOCKS_FLAG: u8 = 0x20;

/// The input that has arrived. Reading past it fails with `WouldBlock` until it has ended.
#[derive(Default)]
struct InputQueue {
    slices: VecDeque<Bytes>,
    size_bytes: usize,
    is_ended: bool,
}

impl InputQueue {
    /// If the header of an LZ4 frame is next, returns its block size and the number of such
    /// buffers that its reader allocates.
    fn peek_lz4_header(&self) -> Option<(usize, usize)> {
        let mut bytes = self.slices.iter().flatten().copied();
        match std::array::from_fn(|_| bytes.next().unwrap_or(0)) {
            [0x04, 0x22, 0x4d, 0x18, flags, descriptor] => {
                let size_code = (descriptor >> 4) & 7;
                let is_linked = flags & LZ4_INDEPENDENT_BLOCKS_FLAG == 0;
                Some((256 << (2 * size_code), if is_linked { 3 } else { 2 }))
            }
            // The legacy format.
            [0x02, 0x21, 0x4c, 0x18, ..] => Some((8 * MIB, 2)),
            _ => None,
        }
    }
}

impl BufRead for InputQueue {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        match self.slices.front() {
            Some(slice) => Ok(slice),
            None if self.is_ended => Ok(&[]),
            None => Err(io::ErrorKind::WouldBlock.into()),
        }
    }

    fn consume(&mut self, byte_count: usize) {
        self.size_bytes -= byte_count;
        self.slices.pop_front_if(|slice| {
            slice.advance(byte_count);
            slice.is_empty()
        });
    }
}

impl Read for InputQueue {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let byte_count = self.fill_buf()?.read(buffer)?;
        self.consume(byte_count);
        Ok(byte_count)
    }
}

enum Reader {
    Identity(InputQueue),
    Deflate(Box<ZlibDecoder<InputQueue>>),
    Zstd(zstd::stream::zio::Reader<InputQueue, ZstdContext>),
    Snappy(Box<snap::read::FrameDecoder<InputQueue>>),
    Lz4(Box<lz4_flex::frame::FrameDecoder<InputQueue>>),
}

/// The result of one read.
pub(crate) enum Output {
    /// This many bytes were decompressed. It may be 0 at the end of a frame.
    Bytes(usize),
    NeedsInput,
    End,
}

pub(crate) struct Decompressor {
    reader: Reader,
    name: &'static str,
    /// The Snappy and LZ4 readers cannot resume within a block, so they run only with this much
    /// input, or at its end.
    lookahead_bytes: usize,
    /// The size of the reader's own buffers, where the body's headers choose it.
    reader_bytes: usize,
    has_input: bool,
    has_output: bool,
}

impl Decompressor {
    pub(crate) fn new(encoding: ContentEncoding) -> io::Result<Self> {
        let input = InputQueue::default();
        let (reader, lookahead_bytes) = match encoding {
            ContentEncoding::Identity => (Reader::Identity(input), 0),
            ContentEncoding::Deflate => (Reader::Deflate(ZlibDecoder::new(input).into()), 0),
            ContentEncoding::Zstd => {
                let decoder = zstd::stream::zio::Reader::new(input, ZstdContext::new()?);
                (Reader::Zstd(decoder), 0)
            }
            ContentEncoding::Snappy => {
                let decoder = snap::read::FrameDecoder::new(input);
                (Reader::Snappy(decoder.into()), MIN_LOOKAHEAD_BYTES)
            }
            ContentEncoding::Lz4 | ContentEncoding::ArrowLz4 => {
                let decoder = lz4_flex::frame::FrameDecoder::new(input);
                (Reader::Lz4(decoder.into()), MIN_LOOKAHEAD_BYTES)
            }
        };
        Ok(Self {
            reader,
            name: encoding.header_value().unwrap_or("identity"),
            lookahead_bytes,
            reader_bytes: 0,
            has_input: false,
            has_output: false,
        })
    }

    fn get_input(&mut self) -> &mut InputQueue {
        match &mut self.reader {
            Reader::Identity(input) => input,
            Reader::Deflate(decoder) => decoder.get_mut(),
            Reader::Zstd(decoder) => decoder.reader_mut(),
            Reader::Snappy(decoder) => decoder.get_mut(),
            Reader::Lz4(decoder) => decoder.get_mut(),
        }
    }

    pub(crate) fn buffered_bytes(&self) -> usize {
        let input = match &self.reader {
            Reader::Identity(input) => input,
            Reader::Deflate(decoder) => decoder.get_ref(),
            Reader::Zstd(decoder) => decoder.reader(),
            Reader::Snappy(decoder) => decoder.get_ref(),
            Reader::Lz4(decoder) => decoder.get_ref(),
        };
        // The lookahead counts before it arrives, so that the caller reserves it all at once.
        input.size_bytes.max(self.lookahead_bytes) + self.reader_bytes
    }

    /// Accounts for the frame that the reader is in, or is about to start.
    fn update_sizes(&mut self) {
        match &mut self.reader {
            Reader::Zstd(decoder) => self.reader_bytes = decoder.operation_mut().get_size_bytes(),
            Reader::Lz4(decoder) => {
                let (block_bytes, buffer_count) =
                    decoder.get_ref().peek_lz4_header().unwrap_or_default();
                self.lookahead_bytes = self.lookahead_bytes.max(block_bytes + LZ4_HEADER_BYTES);
                self.reader_bytes = self.reader_bytes.max(buffer_count * block_bytes);
            }
            Reader::Identity(_) | Reader::Deflate(_) | Reader::Snappy(_) => {}
        }
    }

    pub(crate) fn push(&mut self, bytes: Bytes) {
        if !bytes.is_empty() {
            self.has_input = true;
            let input = self.get_input();
            input.size_bytes += bytes.len();
            input.slices.push_back(bytes);
            self.update_sizes();
        }
    }

    pub(crate) fn end_input(&mut self) {
        self.get_input().is_ended = true;
    }

    /// Decompresses the next bytes into `buffer`, which must not be empty.
    pub(crate) fn read(&mut self, buffer: &mut [u8]) -> Result<Output> {
        let is_ended = self.get_input().is_ended;
        let available_bytes = self.get_input().size_bytes;
        if is_ended && !self.has_input {
            return Ok(Output::End);
        }
        if !is_ended && available_bytes < self.lookahead_bytes {
            return Ok(Output::NeedsInput);
        }
        let result = match &mut self.reader {
            Reader::Identity(input) => input.read(buffer),
            Reader::Deflate(decoder) => decoder.read(buffer),
            Reader::Zstd(decoder) => decoder.read(buffer),
            Reader::Snappy(decoder) => decoder.read(buffer),
            Reader::Lz4(decoder) => decoder.read(buffer),
        };
        self.update_sizes();
        let remaining_bytes = self.get_input().size_bytes;
        let name = self.name;
        match result {
            Ok(0) if remaining_bytes < available_bytes => Ok(Output::Bytes(0)),
            Ok(0) if available_bytes > 0 => {
                bail!(BadData, "the body continues after its {name} stream")
            }
            Ok(0) if !is_ended => Ok(Output::NeedsInput),
            // Unlike an empty body, this is what remains of rows that a compressor did not flush.
            Ok(0) if !self.has_output => bail!(
                Checksum,
                "the {name} stream has no data, so it may be incomplete; close the writer, and send it again"
            ),
            Ok(0) => Ok(Output::End),
            Ok(byte_count) => {
                self.has_output = true;
                Ok(Output::Bytes(byte_count))
            }
            Err(cause)
                if cause.kind() == io::ErrorKind::WouldBlock && self.lookahead_bytes == 0 =>
            {
                Ok(Output::NeedsInput)
            }
            Err(cause) => Err(Error::from_source(
                ErrorKind::BadData,
                format_args!("the body is not a complete {name} stream"),
                cause,
            )),
        }
    }
}
