//! What an upload with `new_files` does with a loaded file whose content has changed.

use std::str::FromStr;

use tunnel_types::{Error, Result, bail, quote_text};

/// What to do with a loaded file whose content has changed, and with a file that may be a copy of a
/// loaded one. The parameter `changed_files`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ChangedFilePolicy {
    /// Fails, and loads nothing.
    #[default]
    Fail,
    /// Reports the file on every run, and loads only the new files.
    Skip,
    /// Loads the whole file again. The rows of its earlier content stay, unless an upsert replaces them.
    Reload,
}

impl FromStr for ChangedFilePolicy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "fail" => Ok(Self::Fail),
            "skip" => Ok(Self::Skip),
            "reload" => Ok(Self::Reload),
            _ => bail!(
                Invalid,
                "`changed_files` is {}; expected fail, skip or reload",
                quote_text(text)
            ),
        }
    }
}
