//! Converts the SDK's errors to Python exceptions, and its messages to Python's keyword syntax.

use pyo3::prelude::*;
use tunnel_types::{Error, render_parameters, unquote_text};

/// Keywords that take a boolean. A message that names one without a value means `True`.
const FLAG_KEYWORDS: [&str; 10] = [
    "allow_empty",
    "create",
    "discard_bad_records",
    "discard_unnamed",
    "evolve_schema",
    "new_files",
    "overwrite_schema",
    "replace",
    "skip_empty_rows",
    "truncate_to_microseconds",
];

/// Returns the exception that corresponds to the error's kind.
pub(crate) fn to_py_err(error: Error) -> PyErr {
    let message = render_message(error.message());
    let arguments = (error.kind().name(), message, error.is_retryable());
    Python::attach(|py| {
        py.import("tunnel.errors")
            .and_then(|module| module.call_method1("_create_error", arguments))
            .map_or_else(|import_error| import_error, PyErr::from_value)
    })
}

/// Rewrites each parameter in an error or a notice as a keyword argument. Spark's options have the
/// same names, and `options(...)` accepts the same syntax.
pub(crate) fn render_message(message: &str) -> String {
    let render = |name: &str, value: Option<&str>| {
        Some(match value.and_then(unquote_text) {
            Some(text) if matches!(name, "null_indicator" | "names") => {
                render_keyword(name, Some(&text))
            }
            Some(text) => format!("{name}={text:?}"),
            None => render_keyword(name, value),
        })
    };
    // Repetitions of the parameter are items of one list.
    render_parameters(message, render).replace("] and null_indicators=[", ", ")
}

fn render_keyword(name: &str, value: Option<&str>) -> String {
    // A parameter that the command line repeats is one keyword with a collection.
    let keyword = match name {
        "null_indicator" => "null_indicators",
        "add_store" => "stores",
        _ => name,
    };
    match (keyword, value) {
        (_, None) if FLAG_KEYWORDS.contains(&keyword) => format!("{keyword}=True"),
        (_, None) => keyword.to_owned(),
        ("null_indicators", Some(text)) => format!("{keyword}=[{text:?}]"),
        ("names", Some(text)) => format!("{keyword}={:?}", Vec::from_iter(text.split(','))),
        ("quote" | "escape", Some("none")) => format!("{keyword}=\"\""),
        (_, Some("true")) => format!("{keyword}=True"),
        (_, Some("false")) => format!("{keyword}=False"),
        (_, Some(number)) if number.parse::<u64>().is_ok() => format!("{keyword}={number}"),
        (_, Some(text)) => format!("{keyword}={text:?}"),
    }
}
