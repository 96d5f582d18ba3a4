//! Receivers of the delimiter positions that a scan finds.

use tunnel_types::limits::{MAX_RECORD_FIELDS, MIB};

/// The number of delimiters that are written without a branch for a block of sparse text.
const SPARSE_BLOCK_DELIMITERS: usize = 4;
/// Text is sparse if its fields have more bytes than this on average.
const SPARSE_FIELD_BYTES: usize = 32;

pub(super) trait DelimiterSink {
    /// Creates a sink for text of `text_length` bytes.
    fn new(text_length: usize) -> Self;

    /// Adds the delimiters in the 64 bytes at `block_offset`. `record_mask` is a subset of
    /// `delimiter_mask`.
    fn push_block(&mut self, block_offset: u32, delimiter_mask: u64, record_mask: u64);

    fn push_delimiter(&mut self, offset: u32, ends_record: bool);
}

/// A vector with writable slots after its end. Writing to them unconditionally, and advancing the
/// length afterwards, avoids unpredictable branches.
pub(super) struct PaddedVec {
    items: Vec<u32>,
    length: usize,
}

impl PaddedVec {
    fn with_capacity(capacity: usize) -> Self {
        Self {
            items: Vec::with_capacity(capacity),
            length: 0,
        }
    }

    /// Returns the 64 slots after the last item.
    #[inline(always)]
    fn reserve_slots(&mut self) -> &mut [u32; 64] {
        if self.items.len() < self.length + 64 {
            self.grow();
        }
        &mut self.items[self.length..].as_chunks_mut().0[0]
    }

    #[cold]
    fn grow(&mut self) {
        self.items.resize(self.length + 2048, 0);
    }

    #[inline(always)]
    fn push(&mut self, item: u32) {
        self.reserve_slots()[0] = item;
        self.length += 1;
    }

    pub(super) fn into_vec(mut self) -> Vec<u32> {
        self.items.truncate(self.length);
        self.items
    }
}

/// Collects every delimiter.
pub(super) struct AllDelimiters {
    pub(super) field_ends: PaddedVec,
    /// For each record, the number of fields in it and in all earlier records.
    pub(super) cumulative_field_counts: PaddedVec,
}

impl DelimiterSink for AllDelimiters {
    fn new(text_length: usize) -> Self {
        Self {
            field_ends: PaddedVec::with_capacity(text_length.min(MIB) / 5),
            cumulative_field_counts: PaddedVec::with_capacity(text_length.min(MIB) / 64),
        }
    }

    #[inline(always)]
    fn push_block(&mut self, block_offset: u32, mut delimiter_mask: u64, mut record_mask: u64) {
        let earlier_field_count = self.field_ends.length as u32;
        let count_slots = self.cumulative_field_counts.reserve_slots();
        let field_count = delimiter_mask.count_ones() as usize;
        let record_count = record_mask.count_ones() as usize;
        let count_fields_through_first_record = |record_mask: u64| {
            let through_first_record = record_mask ^ record_mask.wrapping_sub(1);
            earlier_field_count + (delimiter_mask & through_first_record).count_ones()
        };
        count_slots[0] = count_fields_through_first_record(record_mask);
        if record_count > 1 {
            for slot in &mut count_slots[1..record_count] {
                record_mask &= record_mask - 1;
                *slot = count_fields_through_first_record(record_mask);
            }
        }
        self.cumulative_field_counts.length += record_count;
        // The average is tested first, which keeps this branch predictable for other text.
        let is_sparse = self.field_ends.length * SPARSE_FIELD_BYTES < block_offset as usize;
        if is_sparse && field_count <= SPARSE_BLOCK_DELIMITERS {
            for slot in &mut self.field_ends.reserve_slots()[..SPARSE_BLOCK_DELIMITERS] {
                *slot = block_offset + delimiter_mask.trailing_zeros();
                delimiter_mask &= delimiter_mask.wrapping_sub(1);
            }
            self.field_ends.length += field_count;
            return;
        }
        // Five unrolled groups of 12 cover 60 delimiters, and the final loop adds any others.
        for end_slots in self.field_ends.reserve_slots().as_chunks_mut::<12>().0 {
            for slot in end_slots {
                *slot = block_offset + delimiter_mask.trailing_zeros();
                delimiter_mask &= delimiter_mask.wrapping_sub(1);
            }
            if delimiter_mask == 0 {
                break;
            }
        }
        self.field_ends.length += field_count.min(60);
        while delimiter_mask != 0 {
            self.field_ends
                .push(block_offset + delimiter_mask.trailing_zeros());
            delimiter_mask &= delimiter_mask - 1;
        }
    }

    #[inline(always)]
    fn push_delimiter(&mut self, offset: u32, ends_record: bool) {
        self.field_ends.push(offset);
        if ends_record {
            self.cumulative_field_counts
                .push(self.field_ends.length as u32);
        }
    }
}

/// Collects delimiters as [`AllDelimiters`] does, but more slowly. The rest of a record with more than
/// [`MAX_RECORD_FIELDS`] fields becomes one further field, which bounds the size of its index.
pub(super) struct BoundedDelimiters {
    pub(super) delimiters: AllDelimiters,
    /// The number of field delimiters collected in the current record.
    field_count: usize,
}

impl DelimiterSink for BoundedDelimiters {
    fn new(text_length: usize) -> Self {
        Self {
            delimiters: AllDelimiters::new(text_length),
            field_count: 0,
        }
    }

    fn push_block(&mut self, block_offset: u32, mut delimiter_mask: u64, record_mask: u64) {
        if record_mask == 0 && self.field_count == MAX_RECORD_FIELDS {
            return;
        }
        while delimiter_mask != 0 {
            let bit_index = delimiter_mask.trailing_zeros();
            self.push_delimiter(block_offset + bit_index, record_mask >> bit_index & 1 == 1);
            delimiter_mask &= delimiter_mask - 1;
        }
    }

    fn push_delimiter(&mut self, offset: u32, ends_record: bool) {
        if ends_record || self.field_count < MAX_RECORD_FIELDS {
            self.delimiters.push_delimiter(offset, ends_record);
            self.field_count = if ends_record { 0 } else { self.field_count + 1 };
        }
    }
}

/// Keeps only the offset of the last record delimiter.
pub(super) struct LastRecordDelimiter {
    pub(super) offset: Option<u32>,
}

impl DelimiterSink for LastRecordDelimiter {
    fn new(_text_length: usize) -> Self {
        Self { offset: None }
    }

    #[inline(always)]
    fn push_block(&mut self, block_offset: u32, _delimiter_mask: u64, record_mask: u64) {
        self.offset = if record_mask == 0 {
            self.offset
        } else {
            Some(block_offset + record_mask.ilog2())
        };
    }

    #[inline(always)]
    fn push_delimiter(&mut self, offset: u32, ends_record: bool) {
        self.offset = if ends_record {
            Some(offset)
        } else {
            self.offset
        };
    }
}
