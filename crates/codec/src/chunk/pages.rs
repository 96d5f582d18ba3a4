//! The pages of a chunk: their headers and their decompression.

use std::cell::{Cell, RefCell};

use parquet::basic::Encoding;
use tunnel_types::limits::{MAX_ROW_GROUP_BYTES, MAX_ROW_GROUP_VALUES, MIB};
use tunnel_types::{Error, Result, bail};

use super::bits;
use super::column_chunk::{Chunk, CompressionCodec};
use super::error::build_malformed_chunk_error;
use super::snappy_decoder::decompress_snappy;
use super::thrift::{self, Fields, get_size_field};

// Values of `PageType` in parquet.thrift.
const DATA_PAGE: i64 = 0;
const DICTIONARY_PAGE: i64 = 2;
const DATA_PAGE_V2: i64 = 3;

/// Field ids in parquet.thrift.
pub(super) mod field_id {
    // `PageHeader`.
    pub(super) const PAGE_TYPE: usize = 1;
    pub(in crate::chunk) const UNCOMPRESSED_SIZE: usize = 2;
    pub(in crate::chunk) const COMPRESSED_SIZE: usize = 3;
    pub(super) const CRC: usize = 4;
    pub(super) const DATA_PAGE_HEADER: usize = 5;
    pub(super) const DICTIONARY_PAGE_HEADER: usize = 7;
    pub(super) const DATA_PAGE_HEADER_V2: usize = 8;

    // `DataPageHeader`. `DictionaryPageHeader` shares the first two, and `DataPageHeaderV2` the first.
    pub(super) const VALUE_COUNT: usize = 1;
    pub(super) const ENCODING: usize = 2;
    pub(super) const DEFINITION_ENCODING: usize = 3;
    pub(super) const REPETITION_ENCODING: usize = 4;

    // `DataPageHeaderV2`.
    pub(super) const V2_NULL_COUNT: usize = 2;
    pub(super) const V2_ROW_COUNT: usize = 3;
    pub(super) const V2_ENCODING: usize = 4;
    pub(super) const V2_DEFINITION_BYTES: usize = 5;
    pub(super) const V2_REPETITION_BYTES: usize = 6;
    pub(super) const V2_IS_COMPRESSED: usize = 7;
}

const RLE_ENCODING_ID: i64 = 3;
/// PLAIN, RLE and BIT_PACKED, any of which a writer may declare for levels that a page does not have.
const LEVEL_ENCODING_IDS: [i64; 3] = [0, RLE_ENCODING_ID, 4];

/// The supported encodings, with their numbers in parquet.thrift.
const ENCODINGS: [(i64, Encoding); 6] = [
    (0, Encoding::PLAIN),
    (2, Encoding::PLAIN_DICTIONARY),
    (RLE_ENCODING_ID, Encoding::RLE),
    (5, Encoding::DELTA_BINARY_PACKED),
    (6, Encoding::DELTA_LENGTH_BYTE_ARRAY),
    (8, Encoding::RLE_DICTIONARY),
];

/// A larger scratch buffer is freed after use.
const MAX_RETAINED_SCRATCH_BYTES: usize = 4 * MIB;

thread_local! {
    static ZSTD_DECOMPRESSOR: RefCell<zstd::zstd_safe::DCtx<'static>> = RefCell::default();
    static SCRATCH_BUFFER: Cell<Vec<u8>> = Cell::default();
}

/// Runs `work` with this thread's page buffer. Reusing it across chunks avoids zeroing it and keeps
/// it in the CPU cache.
pub(super) fn with_scratch_buffer<T>(work: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    let mut scratch = SCRATCH_BUFFER.take();
    let result = work(&mut scratch);
    if scratch.capacity() <= MAX_RETAINED_SCRATCH_BYTES {
        SCRATCH_BUFFER.set(scratch);
    }
    result
}

#[derive(Clone, Copy)]
pub(super) enum PageKind {
    Dictionary,
    /// The levels precede the values. They are compressed with them, and are length-prefixed.
    DataV1 {
        is_repetition_rle: bool,
        is_definition_rle: bool,
    },
    /// The levels precede the values, and are never compressed.
    DataV2 {
        repetition_bytes: usize,
        definition_bytes: usize,
        null_count: usize,
        is_compressed: bool,
    },
}

/// A parsed page header with the page's stored bytes.
pub(super) struct Page<'a> {
    pub(super) kind: PageKind,
    /// The number of values, including NULLs.
    pub(super) value_count: usize,
    pub(super) encoding: Encoding,
    pub(super) body: &'a [u8],
    pub(super) uncompressed_bytes: usize,
    crc: Option<u32>,
}

impl<'a> Page<'a> {
    /// Consumes one page from `input`.
    pub(super) fn read(input: &mut &'a [u8]) -> Result<Self> {
        let mut kind_fields = Fields::default();
        let fields = thrift::read_struct(input, &mut kind_fields)?;
        let kind = parse_page_kind(fields[field_id::PAGE_TYPE], &kind_fields)?;
        let encoding_id = match kind {
            PageKind::Dictionary | PageKind::DataV1 { .. } => kind_fields[field_id::ENCODING],
            PageKind::DataV2 { .. } => kind_fields[field_id::V2_ENCODING],
        };
        Ok(Self {
            kind,
            encoding: parse_encoding(encoding_id)?,
            value_count: get_size_field(&kind_fields, field_id::VALUE_COUNT)?,
            uncompressed_bytes: get_size_field(&fields, field_id::UNCOMPRESSED_SIZE)?,
            crc: fields[field_id::CRC].map(|crc| crc as u32),
            body: bits::read_bytes(input, get_size_field(&fields, field_id::COMPRESSED_SIZE)?)?,
        })
    }

    pub(super) fn has_dictionary_keys(&self) -> bool {
        matches!(
            self.encoding,
            Encoding::RLE_DICTIONARY | Encoding::PLAIN_DICTIONARY
        )
    }

    /// Verifies the page's CRC, and returns its content. For a version 2 page, that excludes the
    /// levels, which are then known to lie within `body`.
    pub(super) fn locate_content(&self, codec: CompressionCodec) -> Result<StoredContent<'a>> {
        self.verify_crc()?;
        let (level_bytes, is_compressed) = match self.kind {
            PageKind::Dictionary | PageKind::DataV1 { .. } => (0, true),
            PageKind::DataV2 {
                repetition_bytes,
                definition_bytes,
                is_compressed,
                ..
            } => (repetition_bytes + definition_bytes, is_compressed),
        };
        let size_error = || build_size_error(self.uncompressed_bytes);
        let stored = self.body.get(level_bytes..).ok_or_else(size_error)?;
        let size_bytes = self.uncompressed_bytes.checked_sub(level_bytes);
        Ok(StoredContent {
            codec: if is_compressed && !stored.is_empty() {
                codec
            } else {
                CompressionCodec::Uncompressed
            },
            stored,
            size_bytes: size_bytes.ok_or_else(size_error)?,
        })
    }

    fn verify_crc(&self) -> Result<()> {
        let Some(declared_crc) = self.crc else {
            return Ok(());
        };
        let actual_crc = crc32fast::hash(self.body);
        if declared_crc != actual_crc {
            return Err(build_malformed_chunk_error(format_args!(
                "a page declares the checksum {declared_crc:08x}, but its bytes have {actual_crc:08x}"
            )));
        }
        Ok(())
    }
}

/// The part of a page that may be compressed.
pub(super) struct StoredContent<'a> {
    pub(super) codec: CompressionCodec,
    pub(super) stored: &'a [u8],
    /// The declared size after decompression.
    pub(super) size_bytes: usize,
}

impl<'a> StoredContent<'a> {
    /// Returns the content, which is in `scratch` unless it is stored uncompressed.
    pub(super) fn decompress<'b>(&self, scratch: &'b mut Vec<u8>) -> Result<&'b [u8]>
    where
        'a: 'b,
    {
        let content = match self.codec {
            CompressionCodec::Uncompressed => Some(self.stored),
            CompressionCodec::Snappy => {
                let output = grow_buffer(scratch, self.size_bytes);
                decompress_snappy(self.stored, output).map(|()| &*output)
            }
            CompressionCodec::Zstd => {
                let output = grow_buffer(scratch, self.size_bytes);
                let result = ZSTD_DECOMPRESSOR
                    .with_borrow_mut(|context| context.decompress(output, self.stored));
                result.ok().map(|written_bytes| &output[..written_bytes])
            }
        };
        content
            .filter(|content| content.len() == self.size_bytes)
            .ok_or_else(|| build_size_error(self.size_bytes))
    }

    pub(super) fn decompress_to_vec(&self) -> Result<Vec<u8>> {
        let mut buffer = Vec::new();
        self.decompress(&mut buffer)?;
        buffer.truncate(self.size_bytes);
        Ok(match self.codec {
            CompressionCodec::Uncompressed => self.stored.to_vec(),
            CompressionCodec::Snappy | CompressionCodec::Zstd => buffer,
        })
    }
}

fn build_size_error(declared_bytes: usize) -> Error {
    build_malformed_chunk_error(format_args!(
        "a page does not decompress to its declared size of {declared_bytes} bytes"
    ))
}

/// Returns the first `length` bytes of `buffer`, which grows if it is shorter.
fn grow_buffer(buffer: &mut Vec<u8>, length: usize) -> &mut [u8] {
    if buffer.len() < length {
        buffer.resize(length, 0);
    }
    &mut buffer[..length]
}

fn parse_page_kind(page_type: Option<i64>, fields: &Fields) -> Result<PageKind> {
    match page_type {
        Some(DICTIONARY_PAGE) => Ok(PageKind::Dictionary),
        Some(DATA_PAGE) => Ok(PageKind::DataV1 {
            is_repetition_rle: fields[field_id::REPETITION_ENCODING] == Some(RLE_ENCODING_ID),
            is_definition_rle: fields[field_id::DEFINITION_ENCODING] == Some(RLE_ENCODING_ID),
        }),
        Some(DATA_PAGE_V2) => Ok(PageKind::DataV2 {
            repetition_bytes: get_size_field(fields, field_id::V2_REPETITION_BYTES)?,
            definition_bytes: get_size_field(fields, field_id::V2_DEFINITION_BYTES)?,
            null_count: get_size_field(fields, field_id::V2_NULL_COUNT)?,
            is_compressed: fields[field_id::V2_IS_COMPRESSED] != Some(0),
        }),
        Some(page_type) => Err(build_malformed_chunk_error(format_args!(
            "a page has the unknown type {page_type}"
        ))),
        None => Err(build_malformed_chunk_error(
            "a page header is missing its type",
        )),
    }
}

fn parse_encoding(encoding_id: Option<i64>) -> Result<Encoding> {
    let encoding_id = encoding_id
        .ok_or_else(|| build_malformed_chunk_error("a page header is missing its encoding"))?;
    match ENCODINGS.iter().find(|(id, _)| *id == encoding_id) {
        Some(&(_, encoding)) => Ok(encoding),
        None => Err(build_malformed_chunk_error(format_args!(
            "a page has encoding {encoding_id}, which tunnel.proto does not list"
        ))),
    }
}

/// The header of a page to write: a dictionary page or a version 1 data page.
pub(super) struct PageHeader {
    pub(super) is_dictionary: bool,
    pub(super) value_count: usize,
    pub(super) encoding: Encoding,
    pub(super) uncompressed_bytes: usize,
}

/// Appends a page with its header.
pub(super) fn write_page(header: &PageHeader, body: &[u8], output: &mut Vec<u8>) {
    let encoding_id = ENCODINGS
        .iter()
        .find(|(_, encoding)| *encoding == header.encoding)
        .map_or(0, |(id, _)| *id);
    let value_count = header.value_count as i64;
    let mut write_header = |page_type: i64, kind_field_id: usize, kind_fields: &[i64]| {
        let fields = [
            page_type,
            header.uncompressed_bytes as i64,
            body.len() as i64,
        ];
        thrift::write_i32_fields(&fields, output);
        thrift::begin_struct_field((kind_field_id - field_id::COMPRESSED_SIZE) as u8, output);
        thrift::write_i32_fields(kind_fields, output);
        output.extend_from_slice(&[thrift::STOP; 2]);
    };
    if header.is_dictionary {
        let kind_fields = [value_count, encoding_id];
        write_header(
            DICTIONARY_PAGE,
            field_id::DICTIONARY_PAGE_HEADER,
            &kind_fields,
        );
    } else {
        let kind_fields = [value_count, encoding_id, RLE_ENCODING_ID, RLE_ENCODING_ID];
        write_header(DATA_PAGE, field_id::DATA_PAGE_HEADER, &kind_fields);
    }
    output.extend_from_slice(body);
}

/// Checks what other readers require of a chunk's page headers, but [`Page::read`] does not. A page's
/// CRC does not cover its header.
pub(crate) fn validate_header_fields(chunk: &Chunk, is_repeated: bool) -> Result<()> {
    let mut input = &chunk.data[..];
    while !input.is_empty() {
        let mut kind_fields = Fields::default();
        let fields = thrift::read_struct(&mut { input }, &mut kind_fields)?;
        let page = Page::read(&mut input)?;
        let (struct_id, last_required_id, has_valid_values) = match page.kind {
            PageKind::Dictionary => (field_id::DICTIONARY_PAGE_HEADER, field_id::ENCODING, true),
            PageKind::DataV1 { .. } => {
                let is_level_encoding = |id: usize| {
                    kind_fields[id]
                        .is_some_and(|encoding_id| LEVEL_ENCODING_IDS.contains(&encoding_id))
                };
                (
                    field_id::DATA_PAGE_HEADER,
                    field_id::REPETITION_ENCODING,
                    is_level_encoding(field_id::DEFINITION_ENCODING)
                        && is_level_encoding(field_id::REPETITION_ENCODING),
                )
            }
            PageKind::DataV2 { .. } => {
                let row_count = get_size_field(&kind_fields, field_id::V2_ROW_COUNT)?;
                (
                    field_id::DATA_PAGE_HEADER_V2,
                    field_id::V2_REPETITION_BYTES,
                    row_count == page.value_count || is_repeated && row_count < page.value_count,
                )
            }
        };
        if !(has_valid_values
            && fields.last_struct_id == struct_id
            && fields.has_i32_fields(field_id::COMPRESSED_SIZE)
            && kind_fields.has_i32_fields(last_required_id))
        {
            return Err(build_malformed_chunk_error(
                "a required field of a page header is missing or invalid",
            ));
        }
    }
    Ok(())
}

/// The totals that a chunk's page headers declare.
pub(crate) struct PageHeaderSummary {
    /// The number of values in the data pages, including NULLs.
    pub(crate) value_count: usize,
    /// The size of the chunk with its pages decompressed, including their headers.
    pub(crate) uncompressed_bytes: usize,
    /// The offset of the first data page, which is 0 unless there is a dictionary page.
    pub(crate) data_page_offset: usize,
    pub(crate) encodings: Vec<Encoding>,
    pub(crate) has_plain_data_page: bool,
}

/// Parses every page header without decompressing any page, and enforces the row group limits.
pub(crate) fn scan_page_headers(chunk: &Chunk) -> Result<PageHeaderSummary> {
    let mut summary = PageHeaderSummary {
        value_count: 0,
        uncompressed_bytes: 0,
        data_page_offset: 0,
        encodings: vec![Encoding::RLE],
        has_plain_data_page: false,
    };
    let mut input = &chunk.data[..];
    while !input.is_empty() {
        let page_start = chunk.data.len() - input.len();
        let page = Page::read(&mut input)?;
        let page_end = chunk.data.len() - input.len();
        let header_bytes = page_end - page_start - page.body.len();
        summary.uncompressed_bytes += header_bytes + page.uncompressed_bytes;
        match page.kind {
            PageKind::Dictionary if page_start == 0 => summary.data_page_offset = page_end,
            PageKind::Dictionary => {
                return Err(build_malformed_chunk_error(
                    "the dictionary page is not the first page",
                ));
            }
            PageKind::DataV1 { .. } | PageKind::DataV2 { .. } => {
                summary.value_count += page.value_count;
                summary.has_plain_data_page |= page.encoding == Encoding::PLAIN;
            }
        }
        if !summary.encodings.contains(&page.encoding) {
            summary.encodings.push(page.encoding);
        }
        let value_count = summary.value_count.max(page.value_count);
        if summary.uncompressed_bytes > MAX_ROW_GROUP_BYTES || value_count > MAX_ROW_GROUP_VALUES {
            bail!(
                Limit,
                "a chunk expands past the limit of {} MiB or {MAX_ROW_GROUP_VALUES} values (it has at least {} bytes and {value_count} values); send smaller row groups",
                MAX_ROW_GROUP_BYTES / MIB,
                summary.uncompressed_bytes
            );
        }
    }
    Ok(summary)
}
