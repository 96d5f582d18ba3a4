//! Positional reads of local files.

use std::fs::File;
use std::io;

use bytes::Bytes;
use rustix::buffer::spare_capacity;
use rustix::io::{pread, retry_on_intr};

/// Reads `length` bytes from `start` into a buffer that is not zeroed first. It allocates `length`
/// bytes even if the file is shorter.
///
/// # Errors
///
/// `UnexpectedEof` if the file ends before those bytes, or the error of the read.
pub fn read_exact_at(file: &File, start: u64, length: usize) -> io::Result<Bytes> {
    let mut bytes = Vec::with_capacity(length);
    while bytes.len() < length {
        let offset = start + bytes.len() as u64;
        if retry_on_intr(|| pread(file, spare_capacity(&mut bytes), offset))? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    bytes.truncate(length);
    Ok(bytes.into())
}
