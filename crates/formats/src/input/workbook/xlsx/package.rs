//! The ZIP archive of a workbook: its parts, the relationships between them, and their size limits.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::sync::Arc;

use tunnel_types::limits::{MAX_RECORD_BYTES, MIB};
use tunnel_types::{Error, Result, bail, error, quote_text};
use zip::ZipArchive;

use super::xml::{MalformedXml, XmlReader};
use crate::input::file::is_decoding_error;

/// A part of more than [`EXEMPT_PART_BYTES`] may expand to this multiple of its stored size.
pub(in crate::input::workbook) const MAX_EXPANSION_RATIO: u64 = 200;
const EXEMPT_PART_BYTES: u64 = 32 * MIB as u64;
/// The limit for a part that is read whole, such as the styles.
const MAX_METADATA_BYTES: u64 = 64 * MIB as u64;
/// A fragment of this size and its rendered rows fit in the L2 cache of a core.
const FRAGMENT_BYTES: usize = MIB / 2;

pub(super) struct Package {
    archive: ZipArchive<BufReader<Arc<File>>>,
    file_bytes: u64,
    /// Part names are case-insensitive.
    index_by_lowercase_name: HashMap<String, usize>,
}

pub(super) struct Relationship {
    pub(super) id: String,
    /// The last component of the type's URI, such as `worksheet`.
    pub(super) kind: String,
    pub(super) part_name: String,
}

impl Package {
    pub(super) fn open(file: Arc<File>, file_bytes: u64) -> Result<Self> {
        let archive =
            ZipArchive::new(BufReader::new(file)).map_err(|cause| classify_error(cause.into()))?;
        let index_by_lowercase_name = archive
            .file_names()
            .enumerate()
            .filter_map(|(index, name)| Some((normalize_part_name(&name.ok()?), index)))
            .collect();
        Ok(Self {
            archive,
            file_bytes,
            index_by_lowercase_name,
        })
    }

    pub(super) fn has_part(&self, name: &str) -> bool {
        self.index_by_lowercase_name
            .contains_key(&normalize_part_name(name))
    }

    /// Opens a part, unless its declared size exceeds `max_bytes` or the expansion limit. Reading
    /// fails if the part is larger than it declares.
    pub(super) fn open_part(&mut self, name: &str, max_bytes: u64) -> Result<PartReader<'_>> {
        let Some(&index) = self.index_by_lowercase_name.get(&normalize_part_name(name)) else {
            return Err(MalformedXml("a part of it is missing").into());
        };
        let entry = self
            .archive
            .by_index(index)
            .map_err(|cause| classify_error(cause.into()))?;
        let size_bytes = entry.size();
        let stored_bytes = entry.compressed_size().min(self.file_bytes);
        if size_bytes > EXEMPT_PART_BYTES.max(stored_bytes.saturating_mul(MAX_EXPANSION_RATIO)) {
            bail!(
                Limit,
                "its part {} expands from {stored_bytes} to {size_bytes} bytes, past the limit of \
                 {MAX_EXPANSION_RATIO} times; save the sheet as CSV",
                quote_text(name)
            );
        }
        if size_bytes > max_bytes {
            bail!(
                Limit,
                "its part {} expands to {size_bytes} bytes, past the limit of {} MiB; save the sheet as CSV",
                quote_text(name),
                max_bytes / MIB as u64
            );
        }
        Ok(PartReader {
            reader: Box::new(entry),
            size_bytes,
            buffer: Vec::new(),
            is_exhausted: false,
        })
    }

    pub(super) fn read_part(&mut self, name: &str) -> Result<String> {
        let mut part = self.open_part(name, MAX_METADATA_BYTES)?;
        part.extend_buffer(part.size_bytes as usize + 1)?;
        decode_utf8(part.buffer)
    }

    /// Reads the relationships of the part `source_name`, or those of the package if it is empty.
    pub(super) fn read_relationships(&mut self, source_name: &str) -> Result<Vec<Relationship>> {
        let (directory, base_name) = source_name.rsplit_once('/').unwrap_or(("", source_name));
        let xml = self.read_part(&format!("{directory}/_rels/{base_name}.rels"))?;
        let mut reader = XmlReader::new(&xml, 0);
        let mut relationships = Vec::new();
        while let Some(tag) = reader.read_tag()? {
            if !tag.opens("Relationship") {
                continue;
            }
            let type_uri = tag.decode_attribute("Type")?;
            let target = tag.decode_attribute("Target")?;
            relationships.push(Relationship {
                id: tag.decode_attribute("Id")?,
                kind: type_uri.rsplit('/').next().unwrap_or_default().into(),
                part_name: if target.starts_with('/') {
                    normalize_part_name(&target)
                } else {
                    normalize_part_name(&format!("{directory}/{target}"))
                },
            });
        }
        Ok(relationships)
    }
}

/// Decompresses a part, and verifies its checksum at the end.
pub(super) struct PartReader<'a> {
    reader: Box<dyn Read + 'a>,
    /// The declared size after decompression.
    pub(super) size_bytes: u64,
    /// The bytes that were read but not yet returned.
    buffer: Vec<u8>,
    is_exhausted: bool,
}

impl PartReader<'_> {
    /// Returns whether the last fragment has been read.
    pub(super) fn is_exhausted(&self) -> bool {
        self.is_exhausted
    }

    /// Returns the next fragment of XML, or `None` at the end. Each fragment but the first starts
    /// with an element `element_name`.
    pub(super) fn read_fragment(&mut self, element_name: &str) -> Result<Option<String>> {
        let fragment_end = loop {
            if self.is_exhausted {
                break self.buffer.len();
            }
            if self.buffer.len() >= MAX_RECORD_BYTES {
                bail!(
                    Limit,
                    "the workbook has an XML element of more than {} MiB; save the sheet as CSV",
                    MAX_RECORD_BYTES / MIB
                );
            }
            self.extend_buffer(self.buffer.len().max(FRAGMENT_BYTES))?;
            if !self.is_exhausted
                && let Some(offset @ 1..) = find_last_start_tag(&self.buffer, element_name)
            {
                break offset;
            }
        };
        let remainder = self.buffer.split_off(fragment_end);
        let fragment = std::mem::replace(&mut self.buffer, remainder);
        decode_utf8(fragment).map(|xml| (!xml.is_empty()).then_some(xml))
    }

    fn extend_buffer(&mut self, byte_count: usize) -> Result<()> {
        self.buffer
            .reserve_exact(byte_count.min(self.size_bytes as usize));
        let read_bytes = (&mut self.reader)
            .take(byte_count as u64)
            .read_to_end(&mut self.buffer)
            .map_err(classify_error)?;
        self.is_exhausted = read_bytes < byte_count;
        Ok(())
    }
}

/// Returns the offset of the last start tag of an element `name`, with any prefix.
pub(super) fn find_last_start_tag(xml: &[u8], name: &str) -> Option<usize> {
    memchr::memrchr_iter(b'<', xml).find(|&offset| {
        let rest = &xml[offset + 1..];
        let name_length = rest
            .iter()
            .position(|byte| matches!(byte, b'<' | b'>' | b'/' | ..=b' '));
        name_length.is_some_and(|length| {
            rest[..length].rsplit(|&byte| byte == b':').next() == Some(name.as_bytes())
        })
    })
}

/// Returns `name` in lowercase, without a leading slash and relative components.
fn normalize_part_name(name: &str) -> String {
    let mut components = Vec::new();
    for component in name.split(['/', '\\']) {
        match component {
            "" | "." => {}
            ".." => drop(components.pop()),
            _ => components.push(component),
        }
    }
    components.join("/").to_lowercase()
}

fn decode_utf8(bytes: Vec<u8>) -> Result<String> {
    Ok(String::from_utf8(bytes).map_err(|_| MalformedXml("its XML is not UTF-8"))?)
}

fn classify_error(cause: io::Error) -> Error {
    if !is_decoding_error(&cause) {
        return Error::io("cannot read the workbook", cause);
    }
    error!(
        BadData,
        "the workbook is truncated or corrupt ({cause}); get a complete copy"
    )
    .with_source(cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn last_start_tag_is_complete_and_has_the_exact_name() {
        let xml = b"<row/><x:row r='2'></x:row><rowBreaks/><row";
        assert_eq!(find_last_start_tag(xml, "row"), Some(6));
        assert_eq!(find_last_start_tag(xml, "si"), None);
    }

    #[test]
    fn part_names_are_normalized() {
        assert_eq!(
            normalize_part_name("/xl/../XL\\./Sheet1.xml"),
            "xl/sheet1.xml"
        );
    }
}
