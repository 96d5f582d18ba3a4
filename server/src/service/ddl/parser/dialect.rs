//! What differs in the SQL that MaxCompute's clients send.

use std::borrow::Cow;

use tunnel_types::{Lexer, Result, bail, quote_text};

/// The only schema of a project.
const DEFAULT_SCHEMA: &str = "default";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    Tunnel,
    /// Adds `LIFECYCLE`, the type `JSON`, three-part names, `SET odps.*` and more string escapes.
    /// Names are converted to lower case.
    MaxCompute {
        /// Whether `a.b` names a schema and a table, instead of a project and a table.
        uses_schemas: bool,
    },
}

impl Dialect {
    pub(super) fn is_maxcompute(self) -> bool {
        self != Self::Tunnel
    }

    /// Applies one of MaxCompute's settings. All but two tune its query engine, and are ignored.
    pub(crate) fn apply_setting(&mut self, key: &str, value: &str) -> Result<()> {
        match (key, self) {
            ("odps.default.schema", _) if !value.is_empty() => require_default_schema(value)?,
            ("odps.namespace.schema", Self::MaxCompute { uses_schemas }) => {
                *uses_schemas = value.eq_ignore_ascii_case("true");
            }
            _ => {}
        }
        Ok(())
    }

    /// Rewrites the names and strings of `sql` as Tunnel's dialect would have them.
    pub(super) fn normalize_text(self, sql: &str) -> Result<Cow<'_, str>> {
        if !self.is_maxcompute() {
            return Ok(sql.into());
        }
        let mut lexer = Lexer::new(sql)?;
        let mut text = sql[..lexer.get_next_offset()].to_owned();
        while !lexer.is_at_end() {
            let start_offset = lexer.get_next_offset();
            lexer.skip_token();
            // This includes the whitespace and comments after the token.
            let token = &sql[start_offset..lexer.get_next_offset()];
            match token.chars().next() {
                Some(quote @ ('\'' | '"')) => resolve_escapes(token, quote, &mut text),
                _ => text += &token.to_ascii_lowercase(),
            }
        }
        Ok(text.into())
    }
}

/// Appends `token`, with the escapes that the lexer lacks resolved up to its closing `quote`.
fn resolve_escapes(token: &str, quote: char, output: &mut String) {
    let mut characters = token.chars().peekable();
    output.extend(characters.next());
    while let Some(character) = characters.next() {
        if character == quote {
            output.push(quote);
            match characters.next_if_eq(&quote) {
                Some(_) => output.push(quote),
                None => break,
            }
        } else if character != '\\' {
            output.push(character);
        } else {
            match characters.next() {
                Some('0') => output.push('\0'),
                Some('b') => output.push('\u{8}'),
                Some('n') => output.push('\n'),
                Some('r') => output.push('\r'),
                Some('t') => output.push('\t'),
                Some(escaped @ ('\'' | '"' | ';')) if escaped != quote => output.push(escaped),
                escaped => output.extend(['\\'].into_iter().chain(escaped)),
            }
        }
    }
    output.extend(characters);
}

/// Fails with `NotFound` for any other schema, whose tables would collide with those of `default`.
pub(crate) fn require_default_schema(schema: &str) -> Result<()> {
    if !schema.eq_ignore_ascii_case(DEFAULT_SCHEMA) {
        bail!(
            NotFound,
            "there is no schema {}; a project has only the schema {DEFAULT_SCHEMA}, so use another project instead",
            quote_text(schema)
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tunnel_types::ErrorKind;

    use super::super::{parse_statements, parse_statements_in};
    use super::*;

    const MAXCOMPUTE: Dialect = Dialect::MaxCompute {
        uses_schemas: false,
    };

    #[test]
    fn maxcompute_statements_have_their_equivalent() {
        for (sql, equivalent) in [
            ("DROP TABLE `P`.`default`.`T`", "DROP TABLE p.t"),
            ("SET odps.sql.x=a.b; DROP TABLE t", "DROP TABLE t"),
            ("SET odps.namespace.schema=true; DESC default.t", "DESC t"),
            (
                r#"ALTER TABLE t SET COMMENT 'A\'\"\\n\n''\d' -- \n DROP"#,
                "ALTER TABLE t SET COMMENT 'A''\"\\\\n\n''\\d'",
            ),
            (
                "CREATE TABLE t (ID INT) STORED AS ALIORC LIFECYCLE 7",
                "CREATE TABLE t (id INT) TBLPROPERTIES ('tunnel.lifecycle' = '7')",
            ),
            (
                "ALTER TABLE t SET LIFECYCLE 7",
                "ALTER TABLE t SET TBLPROPERTIES ('tunnel.lifecycle' = '7')",
            ),
        ] {
            assert_eq!(
                parse_statements_in(sql, "shop", MAXCOMPUTE).unwrap(),
                parse_statements(equivalent, "shop").unwrap(),
                "{sql}"
            );
        }
    }

    #[test]
    fn other_schemas_are_rejected() {
        for sql in [
            "DROP TABLE p.s.t",
            "SET odps.default.schema=s; DROP TABLE t",
            "SET odps.namespace.schema=true; DROP TABLE s.t",
        ] {
            let error = parse_statements_in(sql, "shop", MAXCOMPUTE).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::NotFound, "{sql}");
        }
    }
}
