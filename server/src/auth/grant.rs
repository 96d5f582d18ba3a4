//! Permissions on tables, and their text form.

use std::fmt::{self, Display};
use std::str::FromStr;

use tunnel_types::{Error, Result, TableName, error, quote_text};

/// A level of access to a table. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Permission {
    Read,
    /// Adds rows to an existing table, and can remove none.
    Append,
    Write,
    Admin,
}

impl Permission {
    const ALL: [Self; 4] = [Self::Read, Self::Append, Self::Write, Self::Admin];

    fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Append => "append",
            Self::Write => "write",
            Self::Admin => "admin",
        }
    }
}

impl Display for Permission {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// Matches a project name or a table name.
#[derive(Clone, Debug, PartialEq, Eq)]
enum NamePattern {
    Any,
    Exact(String),
}

impl NamePattern {
    fn parse(text: &str) -> Option<Self> {
        if text == "*" {
            return Some(Self::Any);
        }
        let normalized = TableName::new("", text).ok()?;
        Some(Self::Exact(normalized.table().into()))
    }

    fn matches(&self, name: &str) -> bool {
        match self {
            Self::Any => true,
            Self::Exact(expected) => expected == name,
        }
    }

    fn as_str(&self) -> &str {
        match self {
            Self::Any => "*",
            Self::Exact(name) => name,
        }
    }
}

/// A permission on a set of tables, written `PERMISSION:PROJECT.TABLE`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    permission: Permission,
    project: NamePattern,
    table: NamePattern,
}

impl Grant {
    /// `admin:*.*`.
    pub(super) const GLOBAL_ADMIN: Self = Self {
        permission: Permission::Admin,
        project: NamePattern::Any,
        table: NamePattern::Any,
    };

    pub(super) fn allows(&self, permission: Permission, name: &TableName) -> bool {
        self.permission >= permission
            && self.project.matches(name.project())
            && self.table.matches(name.table())
    }

    fn parse(text: &str) -> Option<Self> {
        let (permission_name, scope) = text.split_once(':')?;
        let permission = Permission::ALL
            .into_iter()
            .find(|permission| permission.name().eq_ignore_ascii_case(permission_name))?;
        let scope = if scope == "*" { "*.*" } else { scope };
        let (project, table) = scope.split_once('.')?;
        Some(Self {
            permission,
            project: NamePattern::parse(project)?,
            table: NamePattern::parse(table)?,
        })
    }
}

impl FromStr for Grant {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).ok_or_else(|| {
            error!(
                Invalid,
                "{} is not a grant; expected read, append, write or admin, then :PROJECT.TABLE, with * for any name",
                quote_text(text)
            )
        })
    }
}

impl Display for Grant {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{}:{}.{}",
            self.permission,
            self.project.as_str(),
            self.table.as_str()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(grant: &str, permission: Permission, project: &str, table: &str) -> bool {
        let name = TableName::new(project, table).unwrap();
        grant.parse::<Grant>().unwrap().allows(permission, &name)
    }

    #[test]
    fn permission_includes_only_lower_levels() {
        assert!(allows(
            "write:shop.sales",
            Permission::Read,
            "shop",
            "sales"
        ));
        assert!(allows(
            "write:shop.sales",
            Permission::Write,
            "shop",
            "sales"
        ));
        assert!(!allows(
            "write:shop.sales",
            Permission::Admin,
            "shop",
            "sales"
        ));
        assert!(!allows(
            "read:shop.sales",
            Permission::Write,
            "shop",
            "sales"
        ));
    }

    #[test]
    fn names_match_exactly_or_by_wildcard() {
        assert!(allows("read:shop.*", Permission::Read, "shop", "sales"));
        assert!(allows("read:*.sales", Permission::Read, "other", "sales"));
        assert!(!allows("read:shop.*", Permission::Read, "other", "sales"));
        assert!(!allows(
            "read:shop.sales",
            Permission::Read,
            "shop",
            "sales2"
        ));
    }

    #[test]
    fn text_form_is_normalized() {
        assert_eq!(
            "READ:Shop.Sales".parse::<Grant>().unwrap().to_string(),
            "read:shop.sales"
        );
        assert_eq!("admin:*".parse::<Grant>().unwrap(), Grant::GLOBAL_ADMIN);
    }

    #[test]
    fn malformed_grants_are_rejected() {
        for text in [
            "",
            "read",
            "read:sales",
            "owner:*",
            "read:shop.",
            "read:shop.sa*",
        ] {
            assert!(text.parse::<Grant>().is_err(), "{text}");
        }
    }
}
