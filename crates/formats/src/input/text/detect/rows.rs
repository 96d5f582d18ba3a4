//! Completes detection from the sampled rows: the number of fields, and the decimal separator.

use tunnel_codec::mapping::derive_column_names;
use tunnel_types::text::DecimalSeparator;
use tunnel_types::{Result, Type, bail};

use super::candidate::{DialectCandidate, Sample, SampleLine, build_field_limit_error};
use super::decimal_separator::{FieldSample, detect_decimal_separator};
use super::detected_format::DetectedFormat;
use super::expected_columns::ExpectedColumns;
use super::selection::Selection;
use crate::text_options::TextOptions;

pub(super) fn analyze_rows(
    selection: Selection,
    sample: Sample,
    options: &TextOptions,
    expected: Option<&ExpectedColumns>,
) -> Result<DetectedFormat> {
    let DialectCandidate {
        mut syntax, lines, ..
    } = selection.candidate;
    let header_index = selection.header_index.filter(|&index| index < lines.len());
    let header = header_index.map(|index| &lines[index]);
    // This line sets the number of fields. Any other that has too many is a bad record.
    if header
        .or(lines.first())
        .is_some_and(SampleLine::has_too_many_fields)
    {
        return Err(build_field_limit_error());
    }
    let rows = &lines[header_index.map_or(0, |index| index + 1)..];

    let mut names = if options.names.is_empty() {
        header.map(|header| header.fields.iter().map(ToString::to_string).collect())
    } else {
        Some(options.names.clone())
    };
    let min_field_count = compute_min_field_count(names.as_deref(), expected);
    let field_count = choose_field_count(rows, min_field_count, names.as_deref(), expected);
    if let Some(names) = &mut names {
        names.resize(field_count, String::new());
    }
    let is_padding = |field_index: usize| {
        let is_unnamed = match &names {
            Some(names) => names[field_index].trim().is_empty(),
            None => expected.is_some() && field_index >= min_field_count,
        };
        field_count > 1 && is_unnamed && iter_values(rows, field_index).next().is_none()
    };
    let is_padding_field: Vec<_> = (0..field_count).map(is_padding).collect();

    if options.quote.is_none() && field_count > 1 && !sample.text.contains(&b'"') {
        reject_single_quoted_column(rows, field_count)?;
    }
    if syntax.value_format.decimal_separator == DecimalSeparator::Either {
        let is_semicolon_delimited = syntax.dialect.field_delimiter.starts_with(b";");
        let sample_field = |(field_index, data_type)| {
            let values = iter_values(rows, field_index);
            FieldSample::new(values, data_type, &options.value_format)
        };
        let detect_separator = |fields: Vec<_>| {
            let samples: Vec<_> = fields.into_iter().map(sample_field).collect();
            detect_decimal_separator(&samples, is_semicolon_delimited)
        };
        syntax.value_format.decimal_separator = match expected {
            Some(expected) => detect_separator(list_fractional_fields(
                expected,
                names.as_deref(),
                &is_padding_field,
            )),
            None if is_semicolon_delimited => {
                detect_separator((0..field_count).map(|index| (index, None)).collect())
            }
            // Without a column type, `1,2` could equally be a list.
            None => DecimalSeparator::Point,
        };
    }
    let has_leading_space =
        |field_index| iter_values(rows, field_index).any(|value| value.starts_with(' '));
    let keeps_leading_spaces = options.field_delimiter.is_none()
        && !syntax.dialect.field_delimiter.ends_with(b" ")
        && header.is_some_and(SampleLine::has_space_after_delimiters)
        && (1..field_count).any(has_leading_space);
    let header_range = header.map_or(sample.start..sample.start, |header| {
        header.byte_range.clone()
    });
    Ok(DetectedFormat {
        syntax,
        first_row_offset: header_range.end,
        header: sample.text[header_range].to_vec(),
        names,
        is_padding_field,
        title_line_count: header_index.unwrap_or(0),
        keeps_leading_spaces,
    })
}

/// Returns the non-empty values of one field.
fn iter_values<'a>(rows: &'a [SampleLine], field_index: usize) -> impl Iterator<Item = &'a str> {
    let fields = rows
        .iter()
        .filter_map(move |row| row.fields.get(field_index));
    fields
        .map(AsRef::as_ref)
        .filter(|value: &&str| !value.is_empty())
}

/// Returns the number of fields up to the last named one, or else the number of required columns.
fn compute_min_field_count(names: Option<&[String]>, expected: Option<&ExpectedColumns>) -> usize {
    match names {
        Some(names) => names
            .iter()
            .rposition(|name| !name.trim().is_empty())
            .map_or(1, |index| index + 1),
        None => expected.map_or(1, |expected| expected.required.len()),
    }
}

/// Returns the number of fields that each row is expected to have.
fn choose_field_count(
    rows: &[SampleLine],
    min_field_count: usize,
    names: Option<&[String]>,
    expected: Option<&ExpectedColumns>,
) -> usize {
    let first_field_count = rows.first().map(|row| row.fields.len());
    // Rows may consistently have more or fewer trailing delimiters than the header.
    if let Some(field_count) = first_field_count
        && field_count >= min_field_count
        && rows.iter().all(|row| {
            row.fields.len() == field_count && row.count_used_fields() <= min_field_count
        })
    {
        return field_count;
    }
    match (names, expected) {
        (Some(names), _) => names.len(),
        (None, Some(expected)) => first_field_count
            .filter(|&count| count == expected.column_count())
            .unwrap_or(min_field_count),
        (None, None) => first_field_count.unwrap_or(1),
    }
}

/// Rejects a column in which all values are in single quotes, which may be either data or quoting.
fn reject_single_quoted_column(rows: &[SampleLine], field_count: usize) -> Result<()> {
    let is_single_quoted =
        |value: &str| value.len() > 1 && value.starts_with('\'') && value.ends_with('\'');
    for field_index in 0..field_count {
        if iter_values(rows, field_index).count() > 1
            && iter_values(rows, field_index).all(is_single_quoted)
        {
            bail!(
                BadData,
                "every value of field {} is in single quotes; set `quote='` to remove them, or \
                 `quote=\"` to keep them",
                field_index + 1
            );
        }
    }
    Ok(())
}

/// Returns the index and the column's type of each field whose column can hold fractions.
fn list_fractional_fields<'a>(
    expected: &'a ExpectedColumns,
    names: Option<&[String]>,
    is_padding_field: &[bool],
) -> Vec<(usize, Option<&'a Type>)> {
    let destination = expected.destination;
    let column_indexes: Vec<_> = match names {
        Some(names)
            if names
                .iter()
                .any(|name| destination.find_column(name).is_some()) =>
        {
            derive_column_names(names)
                .iter()
                .map(|name| destination.find_column(name))
                .collect()
        }
        _ => expected
            .list_positional_columns(is_padding_field)
            .into_iter()
            .map(Some)
            .collect(),
    };
    let get_fractional_type = |column_index: usize| {
        let data_type = &destination.schema.columns[column_index].data_type;
        matches!(
            data_type,
            Type::Float | Type::Double | Type::Decimal { scale: 1.., .. }
        )
        .then_some(data_type)
    };
    let data_types = column_indexes
        .into_iter()
        .map(|index| index.and_then(get_fractional_type));
    data_types
        .enumerate()
        .filter(|(_, data_type)| data_type.is_some())
        .collect()
}
