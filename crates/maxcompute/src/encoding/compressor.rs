//! Compresses a response as one stream.

use std::io::{self, Write};
use std::mem::take;

use flate2::write::ZlibEncoder;
use lz4_flex::frame::{BlockSize, FrameInfo};

use super::name::ContentEncoding;

/// The fastest level of zlib and of zstd, since one core compresses the whole response.
const LEVEL: u8 = 1;

pub(crate) enum Compressor {
    Identity,
    Deflate(Box<ZlibEncoder<Vec<u8>>>),
    Zstd(zstd::Encoder<'static, Vec<u8>>),
    Snappy(Box<snap::write::FrameEncoder<Vec<u8>>>),
    Lz4(Box<lz4_flex::frame::FrameEncoder<Vec<u8>>>),
}

impl Compressor {
    pub(crate) fn new(encoding: ContentEncoding) -> io::Result<Self> {
        let output = Vec::new();
        Ok(match encoding {
            ContentEncoding::Identity => Self::Identity,
            ContentEncoding::Deflate => {
                let level = flate2::Compression::new(LEVEL.into());
                Self::Deflate(ZlibEncoder::new(output, level).into())
            }
            ContentEncoding::Zstd => Self::Zstd(zstd::Encoder::new(output, LEVEL.into())?),
            ContentEncoding::Snappy => Self::Snappy(snap::write::FrameEncoder::new(output).into()),
            ContentEncoding::Lz4 | ContentEncoding::ArrowLz4 => {
                let frame = FrameInfo::new().block_size(BlockSize::Max64KB);
                Self::Lz4(lz4_flex::frame::FrameEncoder::with_frame_info(frame, output).into())
            }
        })
    }

    /// Consumes `input`, and returns the output that is ready.
    pub(crate) fn compress(&mut self, input: Vec<u8>) -> io::Result<Vec<u8>> {
        match self {
            Self::Identity => Ok(input),
            Self::Deflate(encoder) => encoder.write_all(&input).map(|()| take(encoder.get_mut())),
            Self::Zstd(encoder) => encoder.write_all(&input).map(|()| take(encoder.get_mut())),
            Self::Snappy(encoder) => encoder.write_all(&input).map(|()| take(encoder.get_mut())),
            Self::Lz4(encoder) => encoder.write_all(&input).map(|()| take(encoder.get_mut())),
        }
    }

    /// Consumes the last `input`, and returns the rest of the output.
    pub(crate) fn finish(mut self, input: Vec<u8>) -> io::Result<Vec<u8>> {
        let mut output = self.compress(input)?;
        output.extend(match self {
            Self::Identity => Vec::new(),
            Self::Deflate(encoder) => encoder.finish()?,
            Self::Zstd(encoder) => encoder.finish()?,
            Self::Snappy(mut encoder) => encoder.flush().map(|()| take(encoder.get_mut()))?,
            Self::Lz4(encoder) => encoder.finish()?,
        });
        Ok(output)
    }
}
