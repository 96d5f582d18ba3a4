//! Selects one dialect candidate, and finds its header line.

use std::borrow::Cow;

use tunnel_codec::mapping::format_name_list;
use tunnel_types::text::{DecimalSeparator, TextFormat};
use tunnel_types::{Column, Error, Result, Type, bail, error, quote_text, sanitize_column_name};

use super::candidate::{DialectCandidate, HeaderMatch, MAX_HEADER_SEARCH_LINES, SampleLine};
use super::expected_columns::ExpectedColumns;
use super::short_header::reject_short_header;
use crate::input::inference::is_typed_value;
use crate::text_options::TextOptions;

pub(super) struct Selection<'a> {
    pub(super) candidate: DialectCandidate<'a>,
    /// The index of the header in the candidate's lines.
    pub(super) header_index: Option<usize>,
}

impl<'a> Selection<'a> {
    /// Selects `candidate`, with its first line as the header if `has_header` is true.
    pub(super) fn new(candidate: DialectCandidate<'a>, has_header: bool) -> Self {
        Self {
            candidate,
            header_index: has_header.then_some(0),
        }
    }
}

/// Removes and returns the candidate with the highest score, or `None` if no candidate has a score.
/// A tie is an error, unless the candidates do not split the lines at all.
fn take_best_candidate<'a, S: Ord>(
    candidates: &mut Vec<DialectCandidate<'a>>,
    compute_score: impl Fn(&DialectCandidate) -> Option<S>,
) -> Result<Option<DialectCandidate<'a>>> {
    let scores: Vec<_> = candidates.iter().map(compute_score).collect();
    let best_score = scores.iter().flatten().max();
    let mut best_indexes = (0..scores.len())
        .filter(|&index| best_score.is_some() && scores[index].as_ref() == best_score);
    let Some(best_index) = best_indexes.next() else {
        return Ok(None);
    };
    if let Some(tied_index) = best_indexes.next()
        && candidates[best_index].modal_field_count > 1
    {
        bail!(
            BadData,
            "its fields may be separated by {} or by {}; set `field_delimiter`",
            candidates[best_index].format_delimiter(),
            candidates[tied_index].format_delimiter()
        );
    }
    Ok(Some(candidates.remove(best_index)))
}

/// Selects by the table's column names and count.
///
/// `undelimited` is the candidate without a delimiter, if the table needs only one column. Another
/// candidate is then selected only if it has a header that shows the file to have more fields.
pub(super) fn select_for_existing_table<'a>(
    mut candidates: Vec<DialectCandidate<'a>>,
    undelimited: Option<DialectCandidate<'a>>,
    options: &TextOptions,
    expected: &ExpectedColumns,
) -> Result<Selection<'a>> {
    let match_header = |candidate: &DialectCandidate| {
        if options.header != Some(false) && options.names.is_empty() {
            candidate.match_header(expected)
        } else {
            HeaderMatch::default()
        }
    };
    let field_counts = if options.names.is_empty() {
        expected.list_field_counts()
    } else {
        [options.names.len(); 2]
    };
    let has_expected_field_count = |line: &&SampleLine| {
        let [required_count, _] = field_counts;
        let has_trailing_delimiter =
            line.fields.len() == required_count + 1 && line.count_used_fields() <= required_count;
        field_counts.contains(&line.fields.len()) || has_trailing_delimiter
    };
    let compute_score = |candidate: &DialectCandidate| {
        let header = match_header(candidate);
        let matching_line_count = candidate
            .lines
            .iter()
            .filter(has_expected_field_count)
            .count();
        let is_viable = match undelimited {
            Some(_) => header.named_column_count > 0 && candidate.lines[0].fields.len() > 1,
            None => header.named_column_count > 0 || matching_line_count > 0,
        };
        is_viable.then_some((
            header.names_all_required,
            header.named_column_count,
            matching_line_count,
        ))
    };
    let candidate = take_best_candidate(&mut candidates, compute_score)?
        .or(undelimited)
        // The first of the candidates with the most fields.
        .or_else(|| {
            candidates
                .into_iter()
                .rev()
                .max_by_key(|candidate| candidate.modal_field_count)
        })
        .ok_or_else(|| error!(Internal, "dialect detection has no candidate delimiter"))?;
    let header_index = resolve_header_match(
        &candidate.lines,
        match_header(&candidate),
        options,
        expected,
    )?;
    Ok(Selection {
        candidate,
        header_index,
    })
}

/// Returns the index of the header line, if `header` or the options show that there is one.
fn resolve_header_match(
    lines: &[SampleLine],
    header: HeaderMatch,
    options: &TextOptions,
    expected: &ExpectedColumns,
) -> Result<Option<usize>> {
    let could_be_row =
        |line: &&SampleLine| !line.could_be_title(lines[header.line_index].fields.len());
    if let Some(line) = lines[..header.line_index].iter().find(could_be_row) {
        bail!(
            BadData,
            "its header comes after a line that may be a row ({}); skip the lines above the header \
             with `skip_lines`, or set `header=false`",
            format_name_list(&line.fields)
        );
    }
    let is_name_or_blank = |field: &Cow<str>| {
        field.trim().is_empty() || expected.destination.find_column(field).is_some()
    };
    let names_any_column = header.named_column_count > 0;
    if names_any_column && expected.strict_schema {
        reject_short_header(&lines[header.line_index..], Some(expected))?;
    }
    let is_header = header.names_all_required
        || names_any_column
            && !expected.strict_schema
            && lines[0].fields.iter().all(is_name_or_blank);
    if names_any_column && !is_header && options.header.is_none() {
        return Err(build_partial_header_error(&lines[0], expected));
    }
    Ok((is_header || options.header == Some(true)).then_some(header.line_index))
}

fn build_partial_header_error(line: &SampleLine, expected: &ExpectedColumns) -> Error {
    let is_named = |column: &Column| {
        line.fields
            .iter()
            .any(|field| column.has_name(&sanitize_column_name(field)))
    };
    let missing_columns = expected
        .required
        .iter()
        .copied()
        .filter(|column| !is_named(column));
    let partition_hint = expected
        .destination
        .format_partition_hint(missing_columns.clone());
    // A lenient upload would put the rows of a missing partition column in the NULL partition.
    let lenient_hint = if partition_hint.is_empty() {
        " (with `strict_schema=false` to fill those with NULL)"
    } else {
        ""
    };
    let has_source_column = expected.destination.get_source_column_bytes() > 0;
    let source_hint = match missing_columns.clone().collect::<Vec<_>>()[..] {
        [column] if matches!(column.data_type, Type::Text(_)) && !has_source_column => format!(
            "; if that column stores file names, set `source_column={}`",
            quote_text(&column.name)
        ),
        _ => String::new(),
    };
    error!(
        BadData,
        "line 1 names some columns of {}, but not {}; set `header=true` if it is a header{lenient_hint}, \
         or `header=false` if it is a row{partition_hint}{source_hint}",
        expected.destination.target.table,
        format_name_list(missing_columns.map(|column| &column.name))
    )
}

/// Selects by the consistency of the field counts. Returns `None` if the file has one column, which
/// never happens if `is_delimiter_fixed`.
pub(super) fn select_for_new_table<'a>(
    mut candidates: Vec<DialectCandidate<'a>>,
    options: &TextOptions,
    is_delimiter_fixed: bool,
) -> Result<Option<Selection<'a>>> {
    let compute_score = |candidate: &DialectCandidate| {
        let first_field_count = candidate.lines.first().map_or(0, |line| line.fields.len());
        let consistent_line_count = if candidate.modal_field_count > 1 {
            candidate.modal_line_count
        } else {
            0
        };
        let is_mostly_consistent =
            consistent_line_count > 1 && consistent_line_count * 2 >= candidate.lines.len();
        let is_first_line_consistent =
            first_field_count > 1 && first_field_count == candidate.modal_field_count;
        let is_viable = is_delimiter_fixed || first_field_count > 1 || is_mostly_consistent;
        is_viable.then_some((is_first_line_consistent, consistent_line_count))
    };
    let Some(candidate) = take_best_candidate(&mut candidates, compute_score)? else {
        return Ok(None);
    };
    if !expects_header(options) || candidate.lines.is_empty() {
        return Ok(Some(Selection::new(candidate, false)));
    }
    if candidate.is_headerless && options.header.is_none() {
        let has_header = detect_unexpected_header(&candidate)?;
        return Ok(Some(Selection::new(candidate, has_header)));
    }
    let mut header_index = 0;
    if options.header.is_none() {
        if options.skip_lines == 0 {
            header_index = find_header_below_title(&candidate)?;
        }
        reject_typed_header(&candidate.lines[header_index], options)?;
        reject_second_header(
            &candidate.lines[header_index + 1..],
            &candidate.syntax.value_format,
        )?;
    }
    if options.names.is_empty() {
        reject_short_header(&candidate.lines[header_index..], None)?;
    }
    Ok(Some(Selection {
        candidate,
        header_index: Some(header_index),
    }))
}

/// For a system that writes a header only on request, returns whether the first line is one: it has
/// only names, above a column of numbers, dates or booleans. The candidate must have a line.
fn detect_unexpected_header(candidate: &DialectCandidate) -> Result<bool> {
    let format = &candidate.syntax.value_format;
    let first_line = &candidate.lines[0];
    let is_null =
        |field: &str| field.is_empty() || candidate.syntax.is_null_indicator(field.as_bytes());
    if first_line.has_typed_value(format) || first_line.fields.iter().any(|field| is_null(field)) {
        return Ok(false);
    }
    let is_typed_column = |field_index: usize| {
        let fields = candidate.lines[1..]
            .iter()
            .filter_map(|row| row.fields.get(field_index));
        let mut values = fields.filter(|field| !is_null(field)).peekable();
        values.peek().is_some() && values.all(|value| is_typed_value(value, format))
    };
    if !(0..first_line.fields.len()).any(is_typed_column) {
        bail!(
            BadData,
            "its first line ({}) may be a header or a row; set `header=true`, or `header=false`, \
             optionally with `names`",
            format_name_list(&first_line.fields)
        );
    }
    Ok(true)
}

/// Selects `undelimited` for a new table of one column, unless `comma_delimited` has a line with
/// several fields.
pub(super) fn select_single_column<'a>(
    undelimited: DialectCandidate<'a>,
    comma_delimited: &DialectCandidate,
    options: &TextOptions,
) -> Result<Selection<'a>> {
    if let Some(line) = comma_delimited
        .lines
        .iter()
        .find(|line| line.fields.len() > 1)
    {
        bail!(
            BadData,
            "its first line has one field, but a later one has commas ({}); set `field_delimiter` or \
             `skip_lines`, or `format=text` to read each line as one value",
            format_name_list(&line.fields)
        );
    }
    let has_header = expects_header(options);
    if has_header
        && options.header.is_none()
        && let Some(first_line) = undelimited.lines.first()
    {
        reject_typed_header(first_line, options)?;
    }
    Ok(Selection::new(undelimited, has_header))
}

/// By default, the file for a new table has a header unless the user provides the names.
fn expects_header(options: &TextOptions) -> bool {
    options.header.unwrap_or(options.names.is_empty())
}

/// Returns the index of a new table's header, after any title. The candidate must have a line.
fn find_header_below_title(candidate: &DialectCandidate) -> Result<usize> {
    let lines = &candidate.lines;
    let format = &candidate.syntax.value_format;
    let first_full_line = lines
        .iter()
        .take(MAX_HEADER_SEARCH_LINES)
        .position(|line| !line.could_be_title(candidate.modal_field_count));
    let Some(index @ 1..) = first_full_line else {
        return Ok(0);
    };
    let first_line = &lines[0];
    let is_data_row = lines[index].has_typed_value(format);
    let is_title_separated = lines[1..=index].iter().any(|line| line.follows_blank_line)
        || lines[..=index]
            .iter()
            .any(|line| line.count_non_blank_fields() == 0 || line.is_comment());
    let has_modal_field_count = first_line.fields.len() == candidate.modal_field_count;
    if !is_title_separated && (has_modal_field_count || first_line.count_non_blank_fields() > 1) {
        let covers_all_lines = lines
            .iter()
            .all(|line| line.count_used_fields() <= first_line.count_used_fields());
        if has_modal_field_count && is_data_row || covers_all_lines {
            return Ok(0);
        }
        bail!(
            BadData,
            "its first line ({}) may be a title or the header; set `skip_lines` if it is a title, \
             or `header=true`",
            format_name_list(&first_line.fields)
        );
    }
    let has_typed_rows = || {
        lines[index + 1..]
            .iter()
            .any(|line| line.has_typed_value(format))
    };
    if is_data_row || !is_title_separated && !has_typed_rows() {
        bail!(
            BadData,
            "its first line ({}) has fewer fields than those after it; set `skip_lines` if there is \
             a title above the header, and otherwise `field_delimiter`",
            format_name_list(&first_line.fields)
        );
    }
    Ok(index)
}

/// Rejects a presumed header that contains a number, a date or a boolean.
fn reject_typed_header(header: &SampleLine, options: &TextOptions) -> Result<()> {
    let format = TextFormat {
        decimal_separator: DecimalSeparator::Either,
        ..options.value_format.clone()
    };
    if header.has_typed_value(&format) {
        bail!(
            BadData,
            "its first line looks like data ({}); set `header=false`, optionally with `names`, or \
             `header=true` if those are names",
            format_name_list(&header.fields)
        );
    }
    Ok(())
}

/// Rejects a second header line, such as one of units. `lines` are those after the header.
fn reject_second_header(lines: &[SampleLine], format: &TextFormat) -> Result<()> {
    let [first_line, rows @ ..] = lines else {
        return Ok(());
    };
    // A label is a unique word above a column in which more than 80% of the values are typed.
    let is_label = |&(field_index, field): &(usize, &Cow<str>)| {
        let values = || rows.iter().filter_map(|row| row.fields.get(field_index));
        let count_typed_values = || {
            values()
                .filter(|value| is_typed_value(value, format))
                .count()
        };
        !field.trim().is_empty()
            && !values().any(|value| value == field)
            && 5 * count_typed_values() > 4 * rows.len().max(3)
    };
    if !first_line.has_typed_value(format)
        && first_line
            .fields
            .iter()
            .enumerate()
            .filter(is_label)
            .count()
            > 1
    {
        bail!(
            BadData,
            "the line under its header ({}) has words above numbers, as a second header would; set \
             `skip_lines` and `names`, or `header=true` if it is a row",
            format_name_list(&first_line.fields)
        );
    }
    Ok(())
}
