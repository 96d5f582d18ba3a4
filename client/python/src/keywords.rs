//! Typed access to a dictionary of keyword arguments.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;

use pyo3::conversion::FromPyObjectOwned;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt};
use tunnel_types::units::parse_size;
use tunnel_types::{error, quote_text};

use crate::errors::to_py_err;

/// The keyword arguments that have not been read yet. `None` is the same as an omitted keyword.
pub(crate) struct Keywords<'py>(Bound<'py, PyDict>);

#[derive(FromPyObject)]
enum Size {
    Bytes(u64),
    Text(String),
}

/// The type of an argument, described for the error about a value of another type.
pub(crate) trait ArgumentType {
    /// Completes "must be".
    const DESCRIPTION: &str;
}

macro_rules! describe_argument_types {
    ($($argument_type:ty => $description:literal,)*) => {
        $(impl ArgumentType for $argument_type {
            const DESCRIPTION: &str = $description;
        })*
    };
}

describe_argument_types! {
    bool => "a bool",
    i16 => "an int from -2**15 to 2**15 - 1",
    u32 => "an int from 0 to 2**32 - 1",
    u64 => "an int from 0 to 2**64 - 1",
    usize => "an int from 0 to 2**64 - 1",
    f64 => "an int or a float",
    String => "a str",
    PathBuf => "a str or an os.PathLike",
    Vec<String> => "a list of str",
    BTreeMap<String, String> => "a dict of str to str",
    Size => "a number of bytes, or a str such as \"64MiB\"",
}

/// Converts the argument `name`, or raises a `TypeError` that names the expected type.
pub(crate) fn extract_argument<'py, T: FromPyObjectOwned<'py> + ArgumentType>(
    name: &str,
    value: &Bound<'py, PyAny>,
) -> PyResult<T> {
    if let Ok(argument) = value.extract::<T>() {
        return Ok(argument);
    }
    // Any value but an int is omitted, since it may be a token.
    let actual = if value.is_exact_instance_of::<PyInt>() {
        value.to_string()
    } else {
        format!("this {}", value.get_type().name()?)
    };
    Err(PyTypeError::new_err(format!(
        "{name} must be {}, not {actual}",
        T::DESCRIPTION
    )))
}

pub(crate) fn build_invalid_keyword_error(name: &str, reason: impl Display) -> PyErr {
    to_py_err(error!(Invalid, "{name}: {reason}"))
}

impl<'py> Keywords<'py> {
    /// Converts `arguments` with `convert`. A keyword that it does not take raises `TypeError`,
    /// since it may be a mistyped safeguard.
    pub(crate) fn convert_all<T>(
        arguments: &Bound<'py, PyDict>,
        convert: impl FnOnce(&Self) -> PyResult<T>,
    ) -> PyResult<T> {
        let keywords = Self(arguments.copy()?);
        let options = convert(&keywords)?;
        match keywords.0.keys().iter().next() {
            None => Ok(options),
            Some(name) => Err(PyTypeError::new_err(format!(
                "unexpected keyword argument {}",
                quote_text(&name.to_string())
            ))),
        }
    }

    pub(crate) fn take<T: FromPyObjectOwned<'py> + ArgumentType>(
        &self,
        name: &str,
    ) -> PyResult<Option<T>> {
        let Some(value) = self.0.get_item(name)? else {
            return Ok(None);
        };
        self.0.del_item(name)?;
        if value.is_none() {
            return Ok(None);
        }
        extract_argument(name, &value).map(Some)
    }

    pub(crate) fn take_or_default<T: FromPyObjectOwned<'py> + ArgumentType + Default>(
        &self,
        name: &str,
    ) -> PyResult<T> {
        Ok(self.take(name)?.unwrap_or_default())
    }

    /// Takes a string and converts it with `parse`.
    pub(crate) fn take_parsed<T, E: Display>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> PyResult<Option<T>> {
        let text: Option<String> = self.take(name)?;
        text.as_deref()
            .map(parse)
            .transpose()
            .map_err(|reason| build_invalid_keyword_error(name, reason))
    }

    /// Takes a number of bytes, or a string such as `"64MiB"`.
    pub(crate) fn take_size(&self, name: &str) -> PyResult<Option<u64>> {
        match self.take(name)? {
            None => Ok(None),
            Some(Size::Bytes(size_bytes)) => Ok(Some(size_bytes)),
            Some(Size::Text(text)) => parse_size(&text)
                .map(Some)
                .map_err(|reason| build_invalid_keyword_error(name, reason)),
        }
    }
}
