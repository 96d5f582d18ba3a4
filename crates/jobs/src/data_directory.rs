//! The default location of Tunnel's local data.

use std::path::PathBuf;

use tunnel_types::{Result, error};

/// Returns `tunnel/NAME` in the user's data directory, without creating it.
///
/// # Errors
///
/// Returns `Invalid` if the user has no home directory.
pub fn get_data_directory(name: &str) -> Result<PathBuf> {
    let data_directory = dirs::data_dir().ok_or_else(|| {
        error!(
            Invalid,
            "there is no home directory for the {name}; set HOME, or specify a directory"
        )
    })?;
    Ok(data_directory.join("tunnel").join(name))
}
