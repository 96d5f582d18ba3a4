//! Reads the one data file of a zip archive.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::sync::Arc;

use flate2::CrcReader;
use flate2::read::DeflateDecoder;
use tunnel_types::{Error, error, quote_text};
use zip::{CompressionMethod, ZipArchive};

use super::expansion::validate_expansion;
use super::readers::{ByteCounter, ByteReader, CountingReader, PositionalReader};

const MAX_NAMES_IN_MESSAGE: usize = 3;

/// What a zip file holds.
pub(super) enum ZipContent {
    Workbook,
    File(ZipEntry),
}

/// The location and the checksum of a file in an archive.
pub(super) struct ZipEntry {
    pub(super) name: String,
    archive_file: Arc<File>,
    data_offset: u64,
    stored_bytes: u64,
    expanded_bytes: u64,
    is_deflated: bool,
    crc: u32,
}

/// Reads the central directory of `file`, which is named `file_name` in errors.
pub(super) fn inspect_archive(file_name: &str, file: Arc<File>) -> io::Result<ZipContent> {
    let build_error = |problem: &str, advice: &str| -> io::Error {
        let error: Error = error!(Unsupported, "{file_name} {problem}; {advice}");
        io::Error::other(error)
    };
    let mut archive = ZipArchive::new(BufReader::new(&*file))?;
    let mut data_files = Vec::new();
    for (index, name) in archive.file_names_raw().enumerate() {
        let name = String::from_utf8_lossy(name);
        if name.starts_with("xl/workbook.") {
            return Ok(ZipContent::Workbook);
        }
        if is_data_file(&name) {
            data_files.push((index, name.into_owned()));
        }
    }
    let has_file = |expected: &str| data_files.iter().any(|(_, name)| name == expected);
    if has_file("mimetype") && has_file("content.xml") {
        return Err(build_error(
            "is an OpenDocument file, which Tunnel does not read",
            "save it as xlsx or CSV",
        ));
    }
    if archive.has_duplicate_names() {
        return Err(build_error(
            "is a zip archive in which several files have the same name",
            "unpack them under different names",
        ));
    }
    let [(index, name)] = data_files.as_slice() else {
        let names = data_files.iter().take(MAX_NAMES_IN_MESSAGE);
        let names: Vec<_> = names.map(|(_, name)| quote_text(name)).collect();
        let problem = match data_files.len() {
            0 => "is a zip archive with no data file".into(),
            count => format!(
                "is a zip archive of {count} files, such as {}",
                names.join(", ")
            ),
        };
        let advice = "it must hold exactly one, so unpack it and upload the files";
        return Err(build_error(&problem, advice));
    };
    let entry = archive.by_index_raw(*index)?;
    let is_deflated = entry.compression() == CompressionMethod::DEFLATE;
    if entry.encrypted() {
        return Err(build_error(
            "is an encrypted zip archive",
            "unpack it first",
        ));
    }
    if !is_deflated && entry.compression() != CompressionMethod::STORE {
        let problem = "is a zip archive with a compression method other than Deflate";
        return Err(build_error(problem, "unpack it first"));
    }
    let stored_bytes = entry.compressed_size().min(file.metadata()?.len());
    validate_expansion(file_name, stored_bytes, entry.size()).map_err(io::Error::other)?;
    Ok(ZipContent::File(ZipEntry {
        name: name.clone(),
        archive_file: file.clone(),
        data_offset: entry.data_start().ok_or(io::ErrorKind::InvalidData)?,
        stored_bytes,
        expanded_bytes: entry.size(),
        is_deflated,
        crc: entry.crc32(),
    }))
}

/// Excludes directories, and the metadata that archivers and engines add.
fn is_data_file(name: &str) -> bool {
    let base_name = name.rsplit(['/', '\\']).next().unwrap_or_default();
    !(base_name.is_empty()
        || base_name.starts_with('.')
        || base_name == "_SUCCESS"
        || name.starts_with("__MACOSX/"))
}

impl ZipEntry {
    /// Returns a reader of the content. The `zip` crate's own reader borrows its archive, and so
    /// cannot be returned.
    pub(super) fn open(self, stored_byte_counter: ByteCounter) -> ByteReader {
        let stored = PositionalReader::new(self.archive_file, self.data_offset);
        let stored = CountingReader::new(stored.take(self.stored_bytes), stored_byte_counter);
        let content: ByteReader = if self.is_deflated {
            Box::new(DeflateDecoder::new(stored))
        } else {
            Box::new(stored)
        };
        Box::new(VerifyingReader {
            content: CrcReader::new(content),
            remaining_bytes: self.expanded_bytes,
            expected_crc: self.crc,
        })
    }
}

/// Fails unless the content has the size and the checksum that the central directory declares.
struct VerifyingReader {
    content: CrcReader<ByteReader>,
    remaining_bytes: u64,
    expected_crc: u32,
}

impl Read for VerifyingReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let byte_count = self.content.read(buffer)?;
        let Some(remaining_bytes) = self.remaining_bytes.checked_sub(byte_count as u64) else {
            return Err(io::Error::other("its content exceeds the declared size"));
        };
        self.remaining_bytes = remaining_bytes;
        let is_at_end = byte_count == 0 && !buffer.is_empty();
        if is_at_end && (remaining_bytes > 0 || self.content.crc().sum() != self.expected_crc) {
            return Err(io::Error::other("its content does not match its checksum"));
        }
        Ok(byte_count)
    }
}
