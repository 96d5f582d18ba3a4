//! A zstd decoder that reports its size, which the window of each frame determines.

use std::io;

use zstd::stream::raw::{DParameter, InBuffer, Operation, OutBuffer, WriteBuf};
use zstd::zstd_safe::{DCtx, get_error_name};

/// Limits the window of a frame to 32 MiB, which every level up to 20 fits.
const MAX_WINDOW_LOG: u32 = 25;

pub(super) struct ZstdContext(DCtx<'static>);

impl ZstdContext {
    pub(super) fn new() -> io::Result<Self> {
        let mut context = DCtx::create();
        let window_limit = DParameter::WindowLogMax(MAX_WINDOW_LOG);
        context.set_parameter(window_limit).map_err(convert_error)?;
        Ok(Self(context))
    }

    pub(super) fn get_size_bytes(&self) -> usize {
        self.0.sizeof()
    }
}

impl Operation for ZstdContext {
    fn run<C: WriteBuf + ?Sized>(
        &mut self,
        input: &mut InBuffer<'_>,
        output: &mut OutBuffer<'_, C>,
    ) -> io::Result<usize> {
        self.0
            .decompress_stream(output, input)
            .map_err(convert_error)
    }

    fn finish<C: WriteBuf + ?Sized>(
        &mut self,
        _output: &mut OutBuffer<'_, C>,
        is_frame_complete: bool,
    ) -> io::Result<usize> {
        match is_frame_complete {
            true => Ok(0),
            false => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

fn convert_error(code: usize) -> io::Error {
    io::Error::other(get_error_name(code))
}
