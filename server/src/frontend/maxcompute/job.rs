//! Parses the XML document that creates an instance.

use quick_xml::Reader;
use quick_xml::escape::unescape;
use quick_xml::events::Event;
use serde_json::{Map, Value};
use tunnel_types::{Error, ErrorKind, Result, bail, quote_text};

const MAX_DEPTH: usize = 32;
/// The name is part of the instance's id.
const MAX_TASK_NAME_BYTES: usize = 256;

/// The one task of a job.
#[derive(Debug, Default, PartialEq)]
pub(super) struct SqlTask {
    pub(super) name: String,
    pub(super) query: String,
    /// The keys and values of the client's hints.
    pub(super) settings: Vec<(String, String)>,
}

/// Parses `Instance/Job/Tasks/SQL`.
///
/// # Errors
///
/// `Invalid` for malformed XML, and `Unsupported` unless the job has exactly one task, which is SQL.
pub(super) fn parse_job(document: &str) -> Result<SqlTask> {
    let mut task = SqlTask::default();
    let mut task_count = 0;
    let mut property_name = String::new();
    let mut property_value = String::new();
    visit_elements(document, |path, text| {
        let ["Instance", "Job", "Tasks", task_path @ ..] = path else {
            return Ok(());
        };
        match task_path {
            ["SQL"] => task_count += 1,
            [task_type] => bail!(
                Unsupported,
                "Tunnel runs only SQL tasks, not {}",
                quote_text(task_type)
            ),
            ["SQL", "Name"] => task.name = text,
            ["SQL", "Query"] => task.query = text,
            ["SQL", "Config", "Property", "Name"] => property_name = text,
            ["SQL", "Config", "Property", "Value"] => property_value = text,
            ["SQL", "Config", "Property"] if property_name == "settings" => {
                task.settings = parse_settings(&property_value)?;
            }
            _ => {}
        }
        Ok(())
    })?;
    if task_count != 1 {
        bail!(
            Unsupported,
            "the job has {task_count} SQL tasks; expected exactly 1"
        );
    }
    if task.name.len() > MAX_TASK_NAME_BYTES {
        bail!(
            Invalid,
            "the task's name has {} bytes; the maximum is {MAX_TASK_NAME_BYTES}",
            task.name.len()
        );
    }
    Ok(task)
}

fn parse_settings(json: &str) -> Result<Vec<(String, String)>> {
    let settings: Map<String, Value> = serde_json::from_str(json).map_err(|cause| {
        Error::from_source(ErrorKind::Invalid, "the task's settings are invalid", cause)
    })?;
    let format_setting = |(key, value)| match value {
        Value::String(text) => (key, text),
        Value::Null => (key, String::new()),
        value => (key, value.to_string()),
    };
    Ok(settings.into_iter().map(format_setting).collect())
}

/// Calls `visit` at the end of each element, with its path and the text after its last child.
fn visit_elements(
    document: &str,
    mut visit: impl FnMut(&[&str], String) -> Result<()>,
) -> Result<()> {
    let build_error = |cause: quick_xml::Error| {
        Error::from_source(ErrorKind::Invalid, "the body is not valid XML", cause)
    };
    let mut reader = Reader::from_str(document);
    reader.config_mut().expand_empty_elements = true;
    let mut path = Vec::new();
    let mut text = String::new();
    loop {
        match reader.read_event().map_err(build_error)? {
            Event::Start(_) if path.len() == MAX_DEPTH => {
                bail!(Limit, "the body's XML nests more than {MAX_DEPTH} deep")
            }
            Event::Start(start) => {
                path.push(start.name().into_inner().to_owned());
                text.clear();
            }
            Event::End(_) => {
                let names: Vec<_> = path.iter().map(String::as_str).collect();
                visit(&names, std::mem::take(&mut text))?;
                path.pop();
            }
            Event::Text(content) => text += &content.xml10_content(),
            Event::CData(content) => text += &content.xml10_content(),
            Event::GeneralRef(name) => {
                let reference = format!("&{};", &*name);
                text += &unescape(&reference).map_err(|cause| build_error(cause.into()))?;
            }
            Event::Eof if path.is_empty() => return Ok(()),
            Event::Eof => bail!(Invalid, "the body's XML is truncated"),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wrap_tasks(tasks: &str) -> String {
        format!("<Instance><Job><Tasks>{tasks}</Tasks></Job></Instance>")
    }

    #[test]
    fn text_references_and_cdata_are_joined() {
        let document = wrap_tasks(
            r#"<SQL><Name>n</Name><Comment/><Config><Property><Name>settings</Name><Value>{"k": true}</Value>
            </Property></Config><Query>a &lt;&#66;<![CDATA[ &amp; ]]>c</Query></SQL>"#,
        );
        let expected = SqlTask {
            name: "n".into(),
            query: "a <B &amp; c".into(),
            settings: vec![("k".into(), "true".into())],
        };
        assert_eq!(parse_job(&document).unwrap(), expected);
    }

    #[test]
    fn other_jobs_are_rejected() {
        for document in [
            wrap_tasks(""),
            wrap_tasks("<SQL/><SQL/>"),
            wrap_tasks("<SQL/><Merge/>"),
            wrap_tasks("<SQL><Query>&external;</Query></SQL>"),
            "<Instance><Job><Tasks><SQL/>".into(),
            "<a>".repeat(100),
        ] {
            assert!(parse_job(&document).is_err(), "{document}");
        }
    }
}
