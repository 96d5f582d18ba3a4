//! Formats batches as delimited text or JSON Lines.

mod column;
mod dictionary;
mod escaping;
mod field;
mod formatter;
mod multiline;
mod nested;
mod quoting;
mod rows;
mod scalars;
mod strings;
#[cfg(test)]
mod tests;
mod tile;

pub use formatter::TextFormatter;
