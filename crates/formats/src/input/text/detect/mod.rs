//! Detects the dialect and the header of a delimited file from a sample of its start. If the sample
//! is ambiguous, detection fails with a message that names the option to set.

mod candidate;
mod decimal_separator;
mod detected_format;
mod expected_columns;
mod rows;
mod selection;
mod short_header;

use tunnel_types::text::json::ObjectMembers;
use tunnel_types::{Result, bail};

use candidate::{DialectCandidate, Sample, SampleLine, build_field_limit_error, find_sign_error};
pub(super) use detected_format::{DetectedFormat, FieldName};
pub(in crate::input) use expected_columns::ExpectedColumns;
use rows::analyze_rows;
use selection::{Selection, select_for_existing_table, select_for_new_table, select_single_column};

use super::dialect::ScanDialect;
use super::syntax::FieldSyntax;
use crate::dialect::EscapeStyle;
use crate::format::Format;
use crate::text_options::TextOptions;

const CANDIDATE_DELIMITERS: [&str; 4] = [",", ";", "\t", "|"];
const HIVE_DELIMITER: &str = "\u{1}";
/// The sample stops growing at this many blank lines and comments, since each takes index memory.
const MAX_SKIPPED_LINES: u64 = 1_000_000;

/// How much of the input a sample covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SampleExtent {
    /// More text can be read at once.
    Prefix,
    /// More text may arrive later, so one record must suffice.
    AllAvailable,
    WholeInput,
}

/// Detects the format of a file that starts with `text`. Returns `None` if more text is needed,
/// which is never the case if `extent` says that `text` is the whole file.
///
/// `expected` is `None` if the file is read for a new table.
pub(super) fn detect_format(
    text: &[u8],
    extent: SampleExtent,
    format: Format,
    options: &TextOptions,
    expected: Option<&ExpectedColumns>,
) -> Result<Option<DetectedFormat>> {
    let is_complete = extent == SampleExtent::WholeInput;
    let (format, options) = options.apply_dialect(format);
    let options = &options;
    reject_undeclared_utf16(text, options)?;
    let needs_one_column = expected.is_some_and(|expected| expected.required.len() == 1);
    // In this mode each line is one value, with no default quote or NULL indicator.
    let is_verbatim = format == Format::Text && needs_one_column && options.names.len() <= 1;
    let base_syntax = build_base_syntax(text, format, options, is_verbatim);
    let text = &text[..base_syntax.dialect.find_footer_start(text)];
    let record_delimiter = &base_syntax.dialect.record_delimiter;
    let Some(preamble) = read_preamble(text, is_complete, record_delimiter, options, is_verbatim)
    else {
        return Ok(None);
    };
    let sample = Sample {
        text,
        start: preamble.end,
        is_complete,
    };
    reject_json_header(&text[sample.start..], format, options, expected)?;

    let build_candidate = |delimiter: &str| DialectCandidate::new(sample, &base_syntax, delimiter);
    let fixed_delimiter = is_verbatim
        .then_some("")
        .or(options.field_delimiter.as_deref())
        .or(preamble.declared_delimiter.as_deref())
        .or((format == Format::Tsv).then_some("\t"));
    let candidates = match fixed_delimiter {
        Some(delimiter) => vec![build_candidate(delimiter)],
        None => build_candidates(sample, &base_syntax, options, expected),
    };
    let mut line_counts = candidates.iter().map(|candidate| candidate.lines.len());
    let lacks_records = match extent {
        SampleExtent::Prefix => line_counts.all(|count| count < 2),
        // A line end that one candidate takes to be inside quotes may not end a record.
        SampleExtent::AllAvailable => line_counts.any(|count| count == 0),
        SampleExtent::WholeInput => false,
    };
    if lacks_records {
        if candidates[0].count_skipped_lines(sample) <= MAX_SKIPPED_LINES {
            return Ok(None);
        }
        // In a file of one column, blank lines are rows.
        if candidates[0].lines.is_empty() && !needs_one_column {
            bail!(
                Limit,
                "it starts with more than {MAX_SKIPPED_LINES} blank lines or comments; remove \
                 them, or set `skip_lines`"
            );
        }
    }

    let has_too_many_fields = |candidate: &DialectCandidate| {
        candidate
            .lines
            .first()
            .is_some_and(SampleLine::has_too_many_fields)
    };
    let may_be_undelimited = needs_one_column || format == Format::Text;
    if !may_be_undelimited && candidates.iter().all(has_too_many_fields) {
        return Err(build_field_limit_error());
    }

    // A sign of another dialect explains a file better than any error about its header.
    let compute_consistency = |candidate: &&DialectCandidate| {
        (candidate.modal_field_count > 1, candidate.modal_line_count)
    };
    let likeliest_syntax = candidates
        .iter()
        .max_by_key(compute_consistency)
        .map(|candidate| candidate.syntax.clone());
    let explain_error = |error| {
        let sign_error = likeliest_syntax
            .as_ref()
            .and_then(|syntax| find_sign_error(sample, syntax));
        sign_error.unwrap_or(error)
    };
    let has_explicit_header = options.header == Some(true);
    let selection = match expected {
        Some(_) if is_verbatim => Selection::new(build_candidate(""), has_explicit_header),
        Some(expected) => {
            let undelimited = (needs_one_column && options.field_delimiter.is_none())
                .then(|| build_candidate(""));
            select_for_existing_table(candidates, undelimited, options, expected)
                .map_err(explain_error)?
        }
        None => match select_for_new_table(candidates, options, fixed_delimiter.is_some())
            .map_err(explain_error)?
        {
            Some(selection) => selection,
            None if format == Format::Text => {
                let mut verbatim_syntax = base_syntax.clone();
                verbatim_syntax.dialect.quote = options.quote.flatten();
                verbatim_syntax.null_indicators = options.null_indicators.clone();
                verbatim_syntax.rejects_foreign_syntax = false;
                Selection::new(
                    DialectCandidate::new(sample, &verbatim_syntax, ""),
                    has_explicit_header,
                )
            }
            None => select_single_column(build_candidate(""), &build_candidate(","), options)?,
        },
    };
    analyze_rows(selection, sample, options, expected).map(Some)
}

/// Returns a candidate for the comma and for each other common delimiter in the sample, or else for
/// Hive's delimiter alone.
fn build_candidates<'a>(
    sample: Sample<'a>,
    base_syntax: &FieldSyntax,
    options: &TextOptions,
    expected: Option<&ExpectedColumns>,
) -> Vec<DialectCandidate<'a>> {
    let build_candidate = |delimiter: &str| DialectCandidate::new(sample, base_syntax, delimiter);
    // A control character in every line is not data, whatever other delimiter fits.
    if sample.text.contains(&HIVE_DELIMITER.as_bytes()[0]) {
        let mut candidate = build_candidate(HIVE_DELIMITER);
        if !candidate.lines.is_empty() && candidate.lines.iter().all(|line| line.fields.len() > 1) {
            candidate.is_headerless = true;
            candidate.syntax.ambiguous_quoting |=
                base_syntax.rejects_foreign_syntax && options.quote.is_none();
            return vec![candidate];
        }
    }
    CANDIDATE_DELIMITERS
        .into_iter()
        .filter(|&delimiter| delimiter == "," || sample.text.contains(&delimiter.as_bytes()[0]))
        .map(|delimiter| {
            let candidate = build_candidate(delimiter);
            if delimiter == "|" && candidate.has_doubled_delimiter(expected, options) {
                build_candidate("||")
            } else if delimiter != "\t" && candidate.has_space_after_delimiters() {
                build_candidate(&format!("{delimiter} "))
            } else {
                candidate
            }
        })
        .collect()
}

/// Returns the syntax that all candidates share, which has no field delimiter.
fn build_base_syntax(
    text: &[u8],
    format: Format,
    options: &TextOptions,
    is_verbatim: bool,
) -> FieldSyntax {
    let quote = options.quote.unwrap_or((!is_verbatim).then_some(b'"'));
    // An explicit CRLF is ignored if the sample has none.
    let explicit_record_delimiter = options
        .record_delimiter
        .as_deref()
        .filter(|&delimiter| delimiter != "\r\n" || contains_crlf(text));
    // An escape that equals the quote means doubling, which is the default.
    let escape = options.escape.filter(|&escape| escape != quote);
    let line_end_escape = escape.flatten().filter(|_| quote.is_none());
    let record_delimiter = explicit_record_delimiter.map_or_else(
        || detect_record_delimiter(text, quote, line_end_escape),
        str::as_bytes,
    );
    let settings = options.dialect_settings();
    let has_bare_quotes = quote.is_some()
        && escape.is_some_and(|escape| {
            escape.is_none() || settings.escape_style == EscapeStyle::Literal
        });
    let null_indicators = if options.null_indicators.is_empty() && !is_verbatim {
        vec![String::new()]
    } else {
        options.null_indicators.clone()
    };
    FieldSyntax {
        dialect: ScanDialect {
            field_delimiter: Vec::new(),
            record_delimiter: record_delimiter.to_vec(),
            accepts_crlf: record_delimiter == b"\n" && settings.accepts_crlf,
            quote,
            escape: escape.flatten(),
            has_bare_quotes,
            escape_style: settings.escape_style,
            comment_prefix: options.comment.clone().map(String::into_bytes),
            footer_line_count: options.skip_footer,
        },
        is_json: false,
        null_indicators,
        ambiguous_quoting: options.ambiguous_quoting
            && format == Format::Text
            && options.quote.is_none(),
        is_quote_assumed: options.quote.is_none() && escape.is_none() && !is_verbatim,
        rejects_foreign_syntax: options.dialect.is_none() && !is_verbatim,
        settings,
        value_format: options.value_format.clone(),
    }
}

fn contains_crlf(text: &[u8]) -> bool {
    memchr::memmem::find(text, b"\r\n").is_some()
}

/// Returns LF (which includes CRLF) or CR, according to the first line end that is neither inside
/// quotes nor after `escape`.
fn detect_record_delimiter(text: &[u8], quote: Option<u8>, escape: Option<u8>) -> &'static [u8] {
    let mut in_quotes = false;
    let mut is_escaped = false;
    let first_line_end = text.iter().position(|&byte| {
        in_quotes ^= Some(byte) == quote;
        let is_line_end = !in_quotes && !is_escaped && matches!(byte, b'\r' | b'\n');
        is_escaped = !is_escaped && Some(byte) == escape;
        is_line_end
    });
    let count_bytes = |byte: u8| memchr::memchr_iter(byte, text).count();
    let is_mostly_cr = count_bytes(b'\r') > count_bytes(b'\n') && !contains_crlf(text);
    match first_line_end.map(|offset| &text[offset..]) {
        Some([b'\r', b'\n', ..] | [b'\r', b'\r', b'\n', ..] | [b'\n', ..]) => b"\n",
        Some(_) if is_mostly_cr || quote.is_some() => b"\r",
        None if is_mostly_cr => b"\r",
        _ => b"\n",
    }
}

/// The lines that detection ignores: those that the user skips, and Excel's `sep=` line.
struct Preamble {
    end: usize,
    /// The field delimiter from the `sep=` line.
    declared_delimiter: Option<String>,
}

/// Returns `None` if `text` is an incomplete sample that ends within the skipped lines.
fn read_preamble(
    text: &[u8],
    is_complete: bool,
    record_delimiter: &[u8],
    options: &TextOptions,
    is_verbatim: bool,
) -> Option<Preamble> {
    let mut line_ends = memchr::memmem::find_iter(text, record_delimiter)
        .map(|offset| offset + record_delimiter.len());
    let skipped_end = match options.skip_lines {
        0 => 0,
        line_count => line_ends
            .nth(line_count - 1)
            .or(is_complete.then_some(text.len()))?,
    };
    Some(match text[skipped_end..] {
        [
            b's',
            b'e',
            b'p',
            b'=',
            delimiter @ ..=127,
            b'\r' | b'\n',
            ..,
        ] if !is_verbatim && !options.dialect_settings().is_headerless => Preamble {
            end: line_ends.next().unwrap_or(skipped_end),
            declared_delimiter: Some(char::from(delimiter).to_string()),
        },
        _ => Preamble {
            end: skipped_end,
            declared_delimiter: None,
        },
    })
}

fn reject_undeclared_utf16(text: &[u8], options: &TextOptions) -> Result<()> {
    let has_alternating_zeros = matches!(
        text,
        [0, 1..=255, 0, 1..=255, ..] | [1..=255, 0, 1..=255, 0, ..]
    );
    if has_alternating_zeros && options.field_delimiter.as_deref() != Some("\0") {
        bail!(
            BadData,
            "line 1 has a zero in every other byte, as UTF-16 does; set `charset=utf-16le` or \
             `charset=utf-16be`"
        );
    }
    Ok(())
}

/// Rejects JSON Lines whose first object would otherwise become the header, or be split into the
/// fields of a row.
fn reject_json_header(
    text: &[u8],
    format: Format,
    options: &TextOptions,
    expected: Option<&ExpectedColumns>,
) -> Result<()> {
    let mut lines = text.trim_ascii_start().split(|byte| b"\r\n".contains(byte));
    let Some(Ok(first_line)) = lines.next().map(str::from_utf8) else {
        return Ok(());
    };
    let has_comma = first_line.contains(',');
    let is_ambiguous = match expected {
        None => format != Format::Text || has_comma,
        // An object may be a value: the only one, or one beside empty or omitted fields.
        Some(expected) => {
            expected.required.len() > 1
                && (expected.strict_schema || has_comma)
                && format != Format::Tsv
                && options.field_delimiter.is_none()
                && text.starts_with(b"{")
                && first_line.ends_with('}')
        }
    };
    if options
        .header
        .unwrap_or(is_ambiguous && options.names.is_empty())
        && ObjectMembers::parse_first(first_line, 0).is_ok()
    {
        bail!(
            BadData,
            "its first line is a JSON object; set `format=jsonl`, or `header=false` if it is a row"
        );
    }
    Ok(())
}
