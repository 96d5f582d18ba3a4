//! The framing of binary values, and the interface of their decoders.

use arrow_array::ArrayRef;
use tunnel_types::{Error, Result, Type, error};

/// The hint for a value that only its text can represent.
pub(super) const STRING_HINT: &str =
    "a STRING column, which `types` sets in a new table, keeps its text";

/// The bytes of a value, or `None` for NULL.
pub(super) type WireValue<'a> = Option<&'a [u8]>;

/// Why a value has no exact representation in its decoder's type.
pub(super) struct Rejection {
    pub(super) text: String,
    pub(super) reason: String,
}

/// Rejections, each with the index of its value among those that were appended together.
pub(super) type Rejections = Vec<(usize, Rejection)>;

/// Why a value was not decoded. The variants are small, so that results stay in registers.
pub(super) enum Failure {
    Malformed,
    Rejected(Box<Rejection>),
}

impl Failure {
    #[cold]
    pub(super) fn reject(text: String, reason: String) -> Self {
        Self::Rejected(Box::new(Rejection { text, reason }))
    }

    /// Adds a rejection of the value at `index` to `rejections`, or fails if it was malformed.
    #[cold]
    pub(super) fn record_rejection(self, index: usize, rejections: &mut Rejections) -> Result<()> {
        match self {
            Self::Malformed => return Err(build_malformed_error()),
            Self::Rejected(rejection) => rejections.push((index, *rejection)),
        }
        Ok(())
    }
}

impl From<Failure> for Error {
    fn from(_: Failure) -> Self {
        build_malformed_error()
    }
}

#[cold]
pub(super) fn build_malformed_error() -> Error {
    error!(BadData, "the server sent malformed binary COPY data")
}

/// Builds one array from the values of one type.
pub(super) trait ValueDecoder {
    /// Appends `values`, with NULL for each one that it adds to `rejections`.
    fn append_values(&mut self, values: &[WireValue], rejections: &mut Rejections) -> Result<()>;

    /// Returns the type of the array.
    fn get_type(&self) -> Type;

    fn finish(self: Box<Self>) -> Result<ArrayRef>;
}

/// Removes the first `N` bytes of `input`.
#[inline]
pub(super) fn take_bytes<const N: usize>(input: &mut &[u8]) -> Result<[u8; N], Failure> {
    let (bytes, remainder) = input.split_first_chunk().ok_or(Failure::Malformed)?;
    *input = remainder;
    Ok(*bytes)
}

#[inline]
pub(super) fn take_i32(input: &mut &[u8]) -> Result<i32, Failure> {
    take_bytes(input).map(i32::from_be_bytes)
}

/// Removes a value, which is its length and its bytes, from the start of `input`.
#[inline]
pub(super) fn take_value<'a>(input: &mut &'a [u8]) -> Result<WireValue<'a>, Failure> {
    match take_i32(input)? {
        -1 => Ok(None),
        length => {
            let parts = input.split_at_checked(length as u32 as usize);
            let (value, remainder) = parts.ok_or(Failure::Malformed)?;
            *input = remainder;
            Ok(Some(value))
        }
    }
}

/// Returns the bytes of a value that must have exactly `N`.
#[inline]
pub(super) fn to_fixed_bytes<const N: usize>(value: &[u8]) -> Result<[u8; N], Failure> {
    value.try_into().map_err(|_| Failure::Malformed)
}
