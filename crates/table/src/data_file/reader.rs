//! Fetches and verifies the column chunks of one data file.

use std::path::Path;
use std::sync::Arc;

use arrow_array::ArrayRef;
use bytes::Bytes;
use parquet::arrow::arrow_reader::ArrowReaderMetadata;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::reader::ChunkReader;
use tunnel_codec::external_parquet::build_reader_metadata;
use tunnel_codec::{
    Chunk, CompressionCodec, PARQUET_MAGIC, get_chunk_byte_range, read_chunk_crcs,
    read_chunk_statistics,
};
use tunnel_runtime::cpu;
use tunnel_store::Store;
use tunnel_types::cast::{Caster, LegacyCalendar};
use tunnel_types::text::TextFormat;
use tunnel_types::{Column, Error, ErrorKind, Result, Type, bail, error};

use super::byte_ranges::FetchedRanges;
use super::field_source::{FieldIndex, FieldSource};
use super::footer::read_footer;
use crate::PhysicalSchema;
use crate::delta::actions::Add;
use crate::delta::log::Log;

/// A file up to this size is read whole, with one request. Its reader holds those bytes outside any
/// memory pool, as it does the decoded footer.
const MAX_PREFETCHED_BYTES: u64 = 64 << 10;

/// A data file whose footer has been read and verified.
pub(crate) struct DataFileReader {
    store: Arc<dyn Store>,
    key: String,
    file: Arc<Add>,
    metadata: ArrowReaderMetadata,
    columns: FieldIndex,
    calendar: LegacyCalendar,
    /// The CRC of every chunk, by row group and then by leaf. `None` unless Tunnel wrote the file.
    chunk_crcs: Option<Vec<u32>>,
    /// The whole file, if it is small.
    content: Option<Bytes>,
}

impl DataFileReader {
    pub(crate) async fn open(log: &Log, file: Arc<Add>) -> Result<Self> {
        let store = log.store().clone();
        let key = log.resolve_file_key(&file)?;
        let url = store.get_url(&key);
        let read_metadata = async {
            let mut content = None;
            if file.size <= MAX_PREFETCHED_BYTES {
                content = Some(store.get_range(&key, 0..file.size).await?);
            }
            let footer = read_footer(&*store, &key, &file, content.as_ref()).await?;
            cpu::catch_panic(|| Self::from_footer(store, key, file, footer, content))
        };
        read_metadata
            .await
            .map_err(|cause| classify_read_error(&url, cause))
    }

    fn from_footer(
        store: Arc<dyn Store>,
        key: String,
        file: Arc<Add>,
        footer: ParquetMetaData,
        content: Option<Bytes>,
    ) -> Result<Self> {
        let entries = footer.file_metadata().key_value_metadata();
        let calendar = LegacyCalendar::from_metadata(|key| {
            let entry = entries?.iter().find(|entry| entry.key == key)?;
            Some(entry.value.as_deref().unwrap_or_default())
        });
        let chunk_crcs = read_chunk_crcs(&footer);
        let metadata = build_reader_metadata(footer.into())?;
        Ok(Self {
            store,
            key,
            file,
            columns: FieldIndex::new(metadata.schema().fields(), 0),
            metadata,
            calendar,
            chunk_crcs,
            content,
        })
    }

    pub(crate) fn metadata(&self) -> &ParquetMetaData {
        self.metadata.metadata()
    }

    pub(super) fn arrow_metadata(&self) -> &ArrowReaderMetadata {
        &self.metadata
    }

    pub(crate) fn url(&self) -> String {
        self.store.get_url(&self.key)
    }

    pub(crate) fn size_bytes(&self) -> u64 {
        self.file.size
    }

    pub(crate) fn row_count(&self) -> u64 {
        self.row_group_row_counts().sum()
    }

    pub(crate) fn row_group_row_counts(&self) -> impl ExactSizeIterator<Item = u64> {
        self.metadata()
            .row_groups()
            .iter()
            .map(|row_group| row_group.num_rows() as u64)
    }

    pub(crate) fn has_checksums(&self) -> bool {
        self.chunk_crcs.is_some()
    }

    pub(super) fn get_chunk_crc(&self, row_group_index: usize, leaf_index: usize) -> Option<u32> {
        let leaf_count = self.metadata().row_group(row_group_index).num_columns();
        Some(self.chunk_crcs.as_ref()?[row_group_index * leaf_count + leaf_index])
    }

    /// Returns the file's path, unless it is in S3, or so small that it is already in memory.
    pub(super) fn get_unread_path(&self) -> Option<String> {
        Some(self.url()).filter(|url| self.content.is_none() && Path::new(url).is_absolute())
    }

    /// Reads the whole file, and compares each chunk with its checksum if it has one.
    pub(crate) async fn verify_checksums(self: &Arc<Self>) -> Result<()> {
        let verify_row_groups = async {
            if self.metadata().num_row_groups() == 0 {
                // Verifies the leading magic number.
                self.fetch_chunks(0, &[]).await?;
            }
            for (row_group_index, row_group) in self.metadata().row_groups().iter().enumerate() {
                let leaf_indexes: Vec<_> = (0..row_group.num_columns()).collect();
                let ranges = self.fetch_chunks(row_group_index, &leaf_indexes).await?;
                let reader = self.clone();
                cpu::spawn(move || {
                    for leaf_index in leaf_indexes {
                        reader.extract_chunk(&ranges, row_group_index, leaf_index)?;
                    }
                    Ok(())
                })
                .await?;
            }
            Ok(())
        };
        verify_row_groups
            .await
            .map_err(|cause| classify_read_error(&self.url(), cause))
    }

    /// Returns where the file stores `column`, or `None` if it does not.
    pub(super) fn find_field(
        &self,
        column: &Column,
        physical_schema: &PhysicalSchema,
    ) -> Option<FieldSource> {
        self.columns.find_column(column, physical_schema)
    }

    /// Whether the file stores a leaf that belongs to none of `columns`.
    pub(crate) fn has_unmatched_leaves(
        &self,
        columns: &[Column],
        physical_schema: &PhysicalSchema,
    ) -> bool {
        let matched_leaf_count: usize = columns
            .iter()
            .filter_map(|column| self.find_field(column, physical_schema))
            .map(|field| field.count_matched_leaves())
            .sum();
        matched_leaf_count < self.metadata.parquet_schema().num_columns()
    }

    /// Whether stored values of `data_type` may be in Spark's legacy calendar.
    pub(crate) fn requires_rebase(&self, data_type: &Type) -> bool {
        self.calendar.affects_dates() && matches!(data_type, Type::Date | Type::Timestamp(_))
    }

    /// For the first row group, this also verifies the file's leading magic number.
    pub(super) async fn fetch_chunks(
        &self,
        row_group_index: usize,
        leaf_indexes: &[usize],
    ) -> Result<FetchedRanges> {
        let mut byte_ranges: Vec<_> = leaf_indexes
            .iter()
            .map(|&leaf_index| {
                get_chunk_byte_range(
                    self.metadata()
                        .row_group(row_group_index)
                        .column(leaf_index),
                )
            })
            .collect();
        let is_first_row_group = row_group_index == 0;
        if is_first_row_group {
            byte_ranges.push(0..PARQUET_MAGIC.len() as u64);
        }
        let ranges = match &self.content {
            Some(content) => FetchedRanges::from_whole_file(content.clone()),
            None => FetchedRanges::fetch(&*self.store, &self.key, byte_ranges).await?,
        };
        if is_first_row_group && ranges.get_bytes(0, PARQUET_MAGIC.len())? != PARQUET_MAGIC {
            bail!(Damaged, "it does not start with the Parquet magic number");
        }
        Ok(ranges)
    }

    /// Returns a stored chunk, verified against its checksum if it has one. The caller sets its codec.
    pub(super) fn extract_chunk(
        &self,
        ranges: &FetchedRanges,
        row_group_index: usize,
        leaf_index: usize,
    ) -> Result<Chunk> {
        let row_group = self.metadata().row_group(row_group_index);
        let column = row_group.column(leaf_index);
        let byte_range = get_chunk_byte_range(column);
        let data = ranges.get_bytes(
            byte_range.start,
            (byte_range.end - byte_range.start) as usize,
        )?;
        let chunk = Chunk::new(CompressionCodec::Uncompressed, data);
        if let Some(expected_crc) = self.get_chunk_crc(row_group_index, leaf_index)
            && chunk.crc != expected_crc
        {
            bail!(
                Damaged,
                "column {} of row group {row_group_index} does not match its checksum: CRC-32 {:08x}, expected {expected_crc:08x}",
                column.column_path().string(),
                chunk.crc
            );
        }
        Ok(Chunk {
            statistics: read_chunk_statistics(column),
            ..chunk
        })
    }

    /// Converts the values of `source`, as the `parquet` crate decodes them, to the type of `column`.
    pub(super) fn cast_array(
        &self,
        array: &ArrayRef,
        source: &FieldSource,
        column: &Column,
    ) -> Result<ArrayRef> {
        let (field, array) = source.rearrange_fields(array, &column.data_type)?;
        Caster::new(&TextFormat::default())
            .with_calendar(self.calendar)
            .cast_column(&field, &array, &column.without_length_limits(), false)
            .map_err(|cause| {
                cause
                    .error
                    .with_kind(ErrorKind::Unsupported)
                    .with_context(self.url())
            })
    }
}

/// Reports a missing or undecodable data file as `Damaged`. Other errors pass through.
pub(crate) fn classify_read_error(url: &str, cause: Error) -> Error {
    const HINT: &str = "restore it from a backup, or read another version";
    match cause.kind() {
        ErrorKind::NotFound => {
            error!(Damaged, "the data file {url} is missing; {HINT}").with_source(cause)
        }
        // `Internal` includes a decoder that panicked on corrupt input.
        ErrorKind::BadData | ErrorKind::Internal | ErrorKind::Damaged => {
            error!(Damaged, "the data file {url} is damaged ({cause}); {HINT}").with_source(cause)
        }
        _ => cause,
    }
}
