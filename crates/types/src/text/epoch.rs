//! Times that are written as a number of units since the Unix epoch.

use std::fmt::{self, Display};
use std::str::FromStr;

use crate::{Error, Result, bail, quote_text};

/// The unit of a number that counts time since 1970-01-01 00:00:00 UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EpochUnit {
    /// `s`
    Seconds,
    /// `ms`
    Milliseconds,
    /// `us`
    Microseconds,
    /// `ns`
    Nanoseconds,
}

/// A time in microseconds since the Unix epoch, rounded down.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct EpochTime {
    pub(super) micros: i64,
    /// Whether the rounding dropped digits.
    pub(super) is_truncated: bool,
}

impl EpochUnit {
    /// Returns the length of the unit in nanoseconds.
    pub fn nanos_per_unit(self) -> i64 {
        match self {
            Self::Seconds => 1_000_000_000,
            Self::Milliseconds => 1_000_000,
            Self::Microseconds => 1000,
            Self::Nanoseconds => 1,
        }
    }

    /// Converts `unscaled` × 10^-`scale` units. Returns `None` on overflow.
    pub(super) fn convert_number(self, unscaled: i128, scale: i64) -> Option<EpochTime> {
        let exponent = i64::from(self.nanos_per_unit().ilog10()) - 3 - scale;
        let factor = 10_i128.checked_pow(exponent.unsigned_abs().try_into().ok()?)?;
        let micros = if exponent >= 0 {
            unscaled.checked_mul(factor)?
        } else {
            unscaled.div_euclid(factor)
        };
        Some(EpochTime {
            micros: micros.try_into().ok()?,
            is_truncated: exponent < 0 && unscaled % factor != 0,
        })
    }
}

impl Display for EpochUnit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Seconds => "s",
            Self::Milliseconds => "ms",
            Self::Microseconds => "us",
            Self::Nanoseconds => "ns",
        })
    }
}

impl FromStr for EpochUnit {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "s" => Ok(Self::Seconds),
            "ms" => Ok(Self::Milliseconds),
            "us" => Ok(Self::Microseconds),
            "ns" => Ok(Self::Nanoseconds),
            _ => bail!(
                Invalid,
                "expected s, ms, us or ns, but got {}",
                quote_text(text)
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_rounded_down_to_microseconds() {
        let convert = |unscaled, scale, unit: &str| {
            let unit: EpochUnit = unit.parse().unwrap();
            let time = unit.convert_number(unscaled, scale)?;
            Some((time.micros, time.is_truncated))
        };
        assert_eq!(convert(15, 1, "s"), Some((1_500_000, false)));
        assert_eq!(convert(17, -2, "ms"), Some((1_700_000, false)));
        assert_eq!(convert(-7, 0, "us"), Some((-7, false)));
        assert_eq!(convert(2000, 0, "ns"), Some((2, false)));
        assert_eq!(convert(-1, 0, "ns"), Some((-1, true)));
        assert_eq!(convert(1, -30, "s"), None);
    }
}
