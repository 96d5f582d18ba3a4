//! The resources that a request's path can name.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;
use tunnel_types::{Result, TableName};

use crate::service::ddl::parser::require_default_schema;

/// What a path names. Project names are valid and in lower case.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Resource {
    /// `/projects/P`
    Project(String),
    /// `/projects/P/tunnel`
    TunnelEndpoint,
    /// `/projects/P/tables`
    Tables(String),
    /// `/projects/P/tables/T`
    Table(TableName),
    /// `/projects/P/tables/T/streams`
    Streams(TableName),
    /// `/projects/P/tables/T/upserts`
    Upserts(TableName),
    /// `/projects/P/tables/T/preview`
    Preview(TableName),
    /// `/projects/P/instances`
    Instances(String),
    /// `/projects/P/instances/ID`, with the ID.
    Instance(String),
    /// Any other path.
    Unknown,
}

impl Resource {
    /// Parses a result of [`decode_path`].
    ///
    /// # Errors
    ///
    /// `Invalid` for an invalid name, and `NotFound` for a schema other than `default`.
    pub(super) fn parse(path: &str) -> Result<Self> {
        let segments: Vec<_> = path.split('/').collect();
        let ["", "projects", project, rest @ ..] = &segments[..] else {
            return Ok(Self::Unknown);
        };
        let rest = match rest {
            ["schemas", schema, rest @ ..] if !rest.is_empty() => {
                require_default_schema(schema)?;
                rest
            }
            rest => rest,
        };
        let name_table = |table: &str| TableName::new(project, table);
        let project = name_table("any")?.project().to_owned();
        Ok(match rest {
            [] => Self::Project(project),
            ["tunnel"] => Self::TunnelEndpoint,
            ["tables"] => Self::Tables(project),
            ["tables", table] => Self::Table(name_table(table)?),
            ["tables", table, "streams"] => Self::Streams(name_table(table)?),
            ["tables", table, "upserts"] => Self::Upserts(name_table(table)?),
            ["tables", table, "preview"] => Self::Preview(name_table(table)?),
            ["instances"] => Self::Instances(project),
            ["instances", id] => Self::Instance((*id).to_owned()),
            _ => Self::Unknown,
        })
    }
}

/// Decodes `path`, without the prefix of the client's endpoint, which is usually `/api`.
pub(super) fn decode_path(path: &str) -> Cow<'_, str> {
    let path = match path.find("/projects/") {
        Some(offset) => &path[offset..],
        None => path.strip_prefix("/api").unwrap_or(path),
    };
    percent_decode_str(path).decode_utf8_lossy()
}
