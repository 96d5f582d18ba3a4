//! Maps files to destination keys, such that no two files have the same key.

use tunnel_types::{Result, bail, error, escape_control_characters, quote_text};

use super::names::RECORDS_DIRECTORY;

/// The key layout that reproduces the source's directory structure.
pub const DEFAULT_KEY_LAYOUT: &str = "{owner}/{path}";

const SIGNATURE_START: &str = "--owner-depth ";
const SIGNATURE_SEPARATOR: &str = " --key-layout ";

enum Segment {
    Literal(String),
    Owner,
    /// The path component of the owner's name at a zero-based index.
    OwnerComponent(usize),
}

/// A key is a prefix that is unique to the owner, followed by the file's path within the owner.
pub(super) struct KeyLayout {
    prefix_segments: Vec<Segment>,
    signature: String,
}

impl KeyLayout {
    pub(super) fn parse(template: &str, owner_depth: usize) -> Result<Self> {
        let build_error = |problem: &str| {
            error!(
                Invalid,
                "the key layout {} {problem}; expected a template such as photos/{{owner}}/{{path}}, \
                 with {{owner}} or its components {{1}} to {{{owner_depth}}}",
                quote_text(template)
            )
        };
        let Some(mut remainder) = template.strip_suffix("/{path}") else {
            return Err(build_error("does not end with /{path}"));
        };
        let is_invalid_component = |component| matches!(component, "" | "." | "..");
        if remainder.split('/').any(is_invalid_component) {
            return Err(build_error("has a component that is empty, . or .."));
        }
        let mut prefix_segments = Vec::new();
        while let Some((literal, after_brace)) = remainder.split_once('{') {
            let (field, after_field) = after_brace.split_once('}').unwrap_or(("", ""));
            let segment = match field.parse::<usize>() {
                Ok(level) if (1..=owner_depth).contains(&level) => {
                    Segment::OwnerComponent(level - 1)
                }
                _ if field == "owner" => Segment::Owner,
                _ => {
                    let problem = format!("has an unknown field {}", quote_text(field));
                    return Err(build_error(&problem));
                }
            };
            prefix_segments.extend([Segment::Literal(literal.into()), segment]);
            remainder = after_field;
        }
        prefix_segments.push(Segment::Literal(format!("{remainder}/")));
        Ok(Self {
            prefix_segments,
            signature: format!("{SIGNATURE_START}{owner_depth}{SIGNATURE_SEPARATOR}'{template}'"),
        })
    }

    /// Identifies the options that determine owner names and keys. The destination stores it and
    /// the journal hashes it, so its format must not change.
    pub(super) fn signature(&self) -> &str {
        &self.signature
    }

    /// Returns the prefix of the owner's keys, which ends with `/`.
    pub(super) fn build_prefix(&self, owner: &str) -> String {
        self.prefix_segments
            .iter()
            .map(|segment| match segment {
                Segment::Literal(literal) => literal,
                Segment::Owner => owner,
                Segment::OwnerComponent(index) => owner.split('/').nth(*index).unwrap_or_default(),
            })
            .collect()
    }

    /// Fails if an owner's keys could collide with another owner's or with the switch records.
    pub(super) fn validate_disjoint_prefixes<'a>(
        &self,
        owners: impl Iterator<Item = &'a String>,
    ) -> Result<()> {
        let mut prefixes: Vec<_> = owners
            .map(|owner| (self.build_prefix(owner), owner.as_str()))
            .collect();
        prefixes.push((format!("{RECORDS_DIRECTORY}/"), RECORDS_DIRECTORY));
        prefixes.sort_unstable();
        prefixes.dedup();
        for [(prefix, owner), (next_prefix, next_owner)] in prefixes.array_windows() {
            if next_prefix.starts_with(prefix) {
                bail!(
                    Invalid,
                    "the key layout puts both {} and {} under {}; use {{owner}} in it",
                    quote_text(owner),
                    quote_text(next_owner),
                    quote_text(prefix)
                );
            }
        }
        Ok(())
    }
}

/// Returns the parameters of a stored [signature](KeyLayout::signature), for an error message.
pub(super) fn describe_signature(signature: &str) -> String {
    let signature = escape_control_characters(signature);
    let fields = signature
        .strip_prefix(SIGNATURE_START)
        .and_then(|remainder| remainder.split_once(SIGNATURE_SEPARATOR));
    match fields {
        Some((depth, template)) => format!("`owner_depth={depth}` and `key_layout` {template}"),
        None => quote_text(&signature),
    }
}

#[cfg(test)]
mod tests {
    use tunnel_types::ErrorKind;

    use super::*;

    fn validate_owners(template: &str, owners: &[&str]) -> Result<()> {
        let owners: Vec<_> = owners.iter().map(|owner| owner.to_string()).collect();
        KeyLayout::parse(template, 2)?.validate_disjoint_prefixes(owners.iter())
    }

    #[test]
    fn prefix_substitutes_the_owner_and_its_components() {
        for (template, expected) in [
            (DEFAULT_KEY_LAYOUT, "a/ann/"),
            ("photos/{2}-{1}/x/{path}", "photos/ann-a/x/"),
        ] {
            let layout = KeyLayout::parse(template, 2).unwrap();
            assert_eq!(layout.build_prefix("a/ann"), expected);
        }
    }

    #[test]
    fn malformed_templates_are_rejected() {
        for template in [
            "{owner}",
            "/{owner}/{path}",
            "../{owner}/{path}",
            "{0}/{path}",
            "{3}/{path}",
            "{owner/{path}",
            "{path}/{path}",
        ] {
            let error = KeyLayout::parse(template, 2).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::Invalid, "{template}");
        }
    }

    #[test]
    fn overlapping_prefixes_are_rejected() {
        let owners = ["a/ann", "a/ann", "a/anna"];
        assert_eq!(validate_owners(DEFAULT_KEY_LAYOUT, &owners), Ok(()));
        assert!(validate_owners("{1}/{path}", &owners).is_err());
        assert!(validate_owners(".tunnel-migrate/{owner}/{path}", &["a/ann"]).is_err());
    }

    #[test]
    fn signature_format_is_stable() {
        let layout = KeyLayout::parse(DEFAULT_KEY_LAYOUT, 2).unwrap();
        assert_eq!(
            layout.signature(),
            "--owner-depth 2 --key-layout '{owner}/{path}'"
        );
        assert_eq!(
            describe_signature(layout.signature()),
            "`owner_depth=2` and `key_layout` '{owner}/{path}'"
        );
    }
}
