//! Builders that the tests of several modules share.

use tunnel_types::text::TextFormat;

use super::dialect::ScanDialect;
use super::syntax::FieldSyntax;

/// Returns a delimited syntax with `"` as the quote and no NULL indicators.
pub(crate) fn build_syntax(
    field_delimiter: &str,
    record_delimiter: &str,
    escape: Option<u8>,
) -> FieldSyntax {
    let dialect = ScanDialect {
        field_delimiter: field_delimiter.into(),
        accepts_crlf: record_delimiter == "\n",
        quote: Some(b'"'),
        escape,
        has_bare_quotes: escape.is_some(),
        ..ScanDialect::from_record_delimiter(record_delimiter.as_bytes())
    };
    FieldSyntax::new(dialect, TextFormat::default())
}
