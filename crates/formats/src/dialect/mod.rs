//! The conventions of other systems' delimited text, which the reader and the formatter share.
//!
//! A dialect is a row of `settings`. The other modules implement the choices in that table.

mod escapes;
pub(crate) mod excel;
pub(crate) mod hive;
pub(crate) mod postgres;
mod settings;
pub(crate) mod stray_quotes;

pub(crate) use escapes::{EscapeStyle, append_unescaped};
pub use settings::Dialect;
pub(crate) use settings::{BinarySyntax, DialectSettings, NestedSyntax};
