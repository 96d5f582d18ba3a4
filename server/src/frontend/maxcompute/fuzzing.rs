//! The entry point of the fuzz target for this front end's parsers.

use http::Request;
use http::header::{AUTHORIZATION, DATE};
use tunnel_types::TableName;

use super::instance_id::Instance;
use super::job::parse_job;
use super::parameters::Parameters;
use super::resource::{Resource, decode_path};
use super::signature::Signature;
use super::xml::Element;
use crate::service::ddl::parser::{Dialect, parse_statements_in};

/// Parses `data` as each part of a request.
///
/// # Panics
///
/// If a parser does, or if a value does not survive a round trip.
pub fn parse_request(data: &[u8]) {
    let text = &*String::from_utf8_lossy(data);
    let (path, query) = text.split_once('?').unwrap_or((text, text));
    let _ = Resource::parse(&decode_path(path));
    if let Ok(table) = TableName::new("p", "t") {
        let _ = Parameters::parse(query).parse_target(&table);
    }
    let dialect = Dialect::MaxCompute {
        uses_schemas: false,
    };
    let _ = parse_statements_in(text, "p", dialect);

    let request = Request::get(if path.starts_with('/') { text } else { "/" })
        .header(AUTHORIZATION, text)
        .header(DATE, text)
        .body(());
    if let Ok((head, ())) = request.map(Request::into_parts)
        && let Ok(signature) = Signature::parse(&head.headers)
    {
        assert!(signature.verify(&head, "secret", 0).is_err());
    }

    if let Ok(instance) = Instance::parse_id(text) {
        assert_eq!(Instance::parse_id(&instance.format_id()), Ok(instance));
    }

    let _ = parse_job(text);
    let is_representable = |character| !matches!(character, '\0'..' ' | '\u{fffe}' | '\u{ffff}');
    let query: String = text.matches(is_representable).collect();
    let document = ["Tasks", "Job", "Instance"].into_iter().fold(
        Element::new("SQL").with_field("Query", &query),
        |child, name| Element::new(name).with_child(child),
    );
    let task = parse_job(&document.to_string());
    assert_eq!(task.map(|task| task.query), Ok(query));
}
