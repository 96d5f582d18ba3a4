//! Finds the unquoted delimiters of a text, 64 bytes at a time.
//!
//! A quote opens a quoted field only at the start of a field, and is data anywhere else. Common
//! dialects are scanned with bit masks alone. Other multi-byte delimiters, comments, and quotes that
//! are data need a state machine, which visits only the bytes that may be special.

use tunnel_runtime::simd::run_vectorized;

use super::sinks::DelimiterSink;
use crate::input::text::dialect::ScanDialect;
use crate::input::text::simd::{Portable, SimdBackend, detect_accelerated_backend};

const EVEN_BITS: u64 = 0x5555_5555_5555_5555;

pub(super) struct ScanOutput<S> {
    pub(super) sink: S,
    /// Whether the text ends inside a quoted field.
    pub(super) has_unclosed_quote: bool,
}

/// Passes the delimiters of `text`, which starts at a record boundary, to a new sink.
pub(super) fn scan_delimiters<S: DelimiterSink>(
    text: &[u8],
    dialect: &ScanDialect,
) -> ScanOutput<S> {
    match detect_accelerated_backend() {
        Some(backend) => scan_with_backend(backend, text, dialect),
        None => scan_with_backend(Portable, text, dialect),
    }
}

fn scan_with_backend<S: DelimiterSink>(
    backend: impl SimdBackend,
    text: &[u8],
    dialect: &ScanDialect,
) -> ScanOutput<S> {
    let quote = dialect.quote;
    let mask_output = match (&dialect.field_delimiter[..], &dialect.record_delimiter[..]) {
        _ if dialect.has_bare_quotes || dialect.may_have_comment(text) => None,
        (field_delimiter @ ([] | [_]), &[record_byte]) => {
            let field_byte = *field_delimiter.first().unwrap_or(&record_byte);
            let delimiters = [field_byte, record_byte];
            if dialect.escape.is_some() {
                run_vectorized(
                    #[inline(always)]
                    || scan_with_masks::<S, false, true>(backend, text, delimiters, dialect),
                )
            } else {
                run_vectorized(
                    #[inline(always)]
                    || scan_with_masks::<S, false, false>(backend, text, delimiters, dialect),
                )
            }
        }
        (&[field_byte, second_byte], &[record_byte])
            if field_byte == second_byte
                && field_byte != record_byte
                && Some(field_byte) != quote
                && dialect.escape.is_none() =>
        {
            run_vectorized(
                #[inline(always)]
                || {
                    scan_with_masks::<S, true, false>(
                        backend,
                        text,
                        [field_byte, record_byte],
                        dialect,
                    )
                },
            )
        }
        _ => None,
    };
    mask_output.unwrap_or_else(|| {
        run_vectorized(
            #[inline(always)]
            || scan_with_state_machine(backend, text, dialect),
        )
    })
}

/// Calls `visit_block` with the offset of each 64-byte block and, for each pair in `needle_pairs`,
/// a mask of the positions of either byte. Stops and returns false when `visit_block` does.
#[inline(always)]
fn for_each_block<const N: usize>(
    backend: impl SimdBackend,
    text: &[u8],
    needle_pairs: [[u8; 2]; N],
    mut visit_block: impl FnMut(u32, [u64; N]) -> bool,
) -> bool {
    let (blocks, tail) = text.as_chunks::<64>();
    let mut padded_tail = [0; 64];
    padded_tail[..tail.len()].copy_from_slice(tail);
    for (block_offset, block) in (0..).step_by(64).zip(blocks) {
        let mut masks = [0; N];
        for (mask, needles) in masks.iter_mut().zip(needle_pairs) {
            *mask = backend.find_either_byte(block, needles);
        }
        if !visit_block(block_offset, masks) {
            return false;
        }
    }
    let tail_mask = (1 << tail.len()) - 1;
    visit_block(
        blocks.len() as u32 * 64,
        needle_pairs.map(|needles| Portable.find_either_byte(&padded_tail, needles) & tail_mask),
    )
}

/// Returns `None` at a quote that is data. With `DOUBLED`, the field delimiter is `field_byte`
/// twice, as in `||`. `ESCAPED` is whether `dialect` has an escape.
#[inline(always)]
fn scan_with_masks<S: DelimiterSink, const DOUBLED: bool, const ESCAPED: bool>(
    backend: impl SimdBackend,
    text: &[u8],
    [field_byte, record_byte]: [u8; 2],
    dialect: &ScanDialect,
) -> Option<ScanOutput<S>> {
    let quote = dialect.quote;
    let escapes_delimiters = dialect.unquoted_escape().is_some();
    let mut sink = S::new(text.len());
    let quoting_enabled_mask = if quote.is_some() { u64::MAX } else { 0 };
    // The carries from the previous block. All ones if it ended inside quotes.
    let mut in_quotes_carry = 0_u64;
    // 1 if a quote may open at the first byte of this block.
    let mut may_open_carry = 1_u64;
    // 1 if the first byte of this block is the second byte of a doubled delimiter.
    let mut pair_carry = 0;
    // 1 if the first byte of this block is escaped.
    let mut escaped_carry = 0;
    let is_complete = for_each_block(
        backend,
        text,
        [
            [field_byte; 2],
            [record_byte; 2],
            [quote.unwrap_or(0); 2],
            [dialect.escape.unwrap_or(0); 2],
        ],
        #[inline(always)]
        |block_offset, [mut field_mask, mut record_mask, mut quote_mask, escape_mask]| {
            if ESCAPED {
                let escaped_mask = find_escaped_bytes(escape_mask, &mut escaped_carry);
                quote_mask &= !escaped_mask;
                if escapes_delimiters {
                    field_mask &= !escaped_mask;
                    record_mask &= !escaped_mask;
                }
            }
            // The last byte of each field delimiter.
            let mut field_last_byte_mask = field_mask;
            if DOUBLED {
                let next_bit = text.get(block_offset as usize + 64) == Some(&field_byte);
                field_mask = find_pair_starts(field_mask & !pair_carry, next_bit);
                field_last_byte_mask = field_mask << 1 | pair_carry;
                pair_carry = field_mask >> 63;
            }
            let quote_mask = quote_mask & quoting_enabled_mask;
            // Set from each opening quote up to, but not including, its closing quote.
            let quoted_mask = backend.compute_prefix_xor(quote_mask) ^ in_quotes_carry;
            // A quote may open after a delimiter, or after a quote if it is doubled.
            let before_opening_mask = field_last_byte_mask | record_mask | quote_mask;
            let data_quote_mask =
                quote_mask & quoted_mask & !(before_opening_mask << 1 | may_open_carry);
            in_quotes_carry = (quoted_mask as i64 >> 63) as u64;
            may_open_carry = before_opening_mask >> 63;
            sink.push_block(
                block_offset,
                (field_mask | record_mask) & !quoted_mask,
                record_mask & !quoted_mask,
            );
            data_quote_mask == 0
        },
    );
    is_complete.then_some(ScanOutput {
        sink,
        has_unclosed_quote: in_quotes_carry != 0,
    })
}

/// Returns a mask of the bytes to which an escape applies. `carry` is 1 if the block's first byte is
/// one, and is updated for the next block.
#[inline(always)]
fn find_escaped_bytes(escape_mask: u64, carry: &mut u64) -> u64 {
    // Each escape that is not itself escaped starts a pair, which any byte completes.
    let active_mask = find_alternate_bits(escape_mask & !*carry);
    let escaped_mask = active_mask << 1 | *carry;
    *carry = active_mask >> 63;
    escaped_mask
}

/// Returns the first, third, fifth and so on of each run of set bits.
#[inline(always)]
fn find_alternate_bits(bits: u64) -> u64 {
    // Adding a run's first bit clears the run, which leaves the runs that start at an odd position.
    let odd_runs = bits & bits.wrapping_add(bits & !(bits << 1) & EVEN_BITS);
    bits & !odd_runs & EVEN_BITS | odd_runs & !EVEN_BITS
}

/// Splits each run of set bits into pairs from its start, and returns the first bit of each
/// complete pair. `next_bit` is the 65th bit.
#[inline(always)]
fn find_pair_starts(bits: u64, next_bit: bool) -> u64 {
    find_alternate_bits(bits) & (bits >> 1 | u64::from(next_bit) << 63)
}

#[inline(always)]
fn scan_with_state_machine<S: DelimiterSink>(
    backend: impl SimdBackend,
    text: &[u8],
    dialect: &ScanDialect,
) -> ScanOutput<S> {
    let ScanDialect {
        field_delimiter,
        record_delimiter,
        quote,
        escape,
        has_bare_quotes,
        ..
    } = dialect;
    let mut sink = S::new(text.len());
    let mut in_quotes = false;
    let mut field_start = 0;
    let skip_comment = |record_start: usize| {
        let record = &text[record_start..];
        if !dialect.is_comment(record) {
            return record_start;
        }
        record_start + memchr::memmem::find(record, record_delimiter).unwrap_or(record.len())
    };
    // Earlier bytes belong to a delimiter, an escape sequence or a comment that was already handled.
    let mut resume_offset = skip_comment(0);
    let escapes_delimiters = dialect.unquoted_escape().is_some();
    let to_needle = |byte: Option<u8>| byte.unwrap_or(record_delimiter[0]);
    let has_delimiter_at = |offset: usize, delimiter: &[u8]| {
        !delimiter.is_empty()
            && delimiter
                .iter()
                .enumerate()
                .all(|(index, byte)| text.get(offset + index) == Some(byte))
    };
    for_each_block(
        backend,
        text,
        [
            [
                record_delimiter[0],
                to_needle(field_delimiter.first().copied()),
            ],
            [to_needle(*quote), to_needle(*escape)],
        ],
        #[inline(always)]
        |block_offset, [delimiter_mask, quote_or_escape_mask]| {
            let mut candidate_mask = delimiter_mask | quote_or_escape_mask;
            while candidate_mask != 0 {
                let offset = (block_offset + candidate_mask.trailing_zeros()) as usize;
                candidate_mask &= candidate_mask - 1;
                if offset < resume_offset {
                    continue;
                }
                let byte = Some(text[offset]);
                let is_doubled_quote = || {
                    in_quotes
                        && !has_bare_quotes
                        && byte == *quote
                        && text.get(offset + 1) == quote.as_ref()
                };
                if byte == *escape && (in_quotes || escapes_delimiters) || is_doubled_quote() {
                    resume_offset = offset + 2;
                } else if byte == *quote {
                    let ends_field = || {
                        matches!(text[offset + 1..], [] | [b'\r', b'\n', ..])
                            || has_delimiter_at(offset + 1, field_delimiter)
                            || has_delimiter_at(offset + 1, record_delimiter)
                    };
                    in_quotes = if in_quotes {
                        *has_bare_quotes && !ends_field()
                    } else {
                        offset == field_start
                    };
                } else if let Some(delimiter) = [record_delimiter, field_delimiter]
                    .into_iter()
                    .find(|delimiter| !in_quotes && has_delimiter_at(offset, delimiter))
                {
                    let ends_record = std::ptr::eq(delimiter, record_delimiter);
                    sink.push_delimiter(offset as u32, ends_record);
                    field_start = offset + delimiter.len();
                    resume_offset = if ends_record {
                        skip_comment(field_start)
                    } else {
                        field_start
                    };
                }
            }
            true
        },
    );
    ScanOutput {
        sink,
        has_unclosed_quote: in_quotes,
    }
}
