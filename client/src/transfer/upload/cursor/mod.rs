//! Loads only the rows of a database that are past a high-water mark, which the table stores.
//!
//! [`record`] finds the source's mark, and [`plan`] selects the rows, with the arithmetic of
//! [`bounds`]. An [`append`] also selects the late rows in its [`window`]. [`run`] commits the rows
//! together with the new mark.

mod append;
mod bounds;
mod plan;
mod record;
mod run;
mod window;

pub use record::{CursorDescription, describe_cursor};
pub(super) use run::upload_new_rows;
