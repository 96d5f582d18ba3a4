//! A cursor that parses the fields of dates and times. All matching ignores ASCII case.

const MAX_OFFSET_HOURS: u32 = 18;
pub(super) const MAX_FRACTION_DIGITS: usize = 9;

/// The unparsed suffix of a text. A method that fails may have consumed part of it.
pub(super) struct Cursor<'a> {
    remaining: &'a str,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self { remaining: text }
    }

    pub(super) fn remaining_bytes(&self) -> usize {
        self.remaining.len()
    }

    pub(super) fn is_at_end(&self) -> bool {
        self.remaining.is_empty()
    }

    /// Consumes `prefix` if it comes next.
    pub(super) fn consume_prefix(&mut self, prefix: &str) -> bool {
        match self.remaining.split_at_checked(prefix.len()) {
            Some((start, rest)) if start.eq_ignore_ascii_case(prefix) => {
                self.remaining = rest;
                true
            }
            _ => false,
        }
    }

    /// Consumes and returns the first of `prefixes` that comes next.
    pub(super) fn consume_any_prefix(&mut self, prefixes: &[&'static str]) -> Option<&'static str> {
        prefixes
            .iter()
            .copied()
            .find(|prefix| self.consume_prefix(prefix))
    }

    /// Parses 1 to `max_digits` digits, and returns their value and their count.
    pub(super) fn parse_digits(&mut self, max_digits: usize) -> Option<(u32, usize)> {
        let digit_count = self
            .remaining
            .bytes()
            .take(max_digits)
            .take_while(u8::is_ascii_digit)
            .count();
        let (digits, rest) = self.remaining.split_at(digit_count);
        self.remaining = rest;
        Some((digits.parse().ok()?, digit_count))
    }

    /// Parses a number of 1 to `max_digits` digits.
    pub(super) fn parse_number(&mut self, max_digits: usize) -> Option<u32> {
        self.parse_digits(max_digits).map(|(number, _)| number)
    }

    /// Parses a number of exactly `width` digits.
    pub(super) fn parse_fixed_width(&mut self, width: usize) -> Option<u32> {
        let (number, digit_count) = self.parse_digits(width)?;
        (digit_count == width).then_some(number)
    }

    /// Parses a fraction of a second of up to `max_digits` digits, as nanoseconds.
    pub(super) fn parse_nanos(&mut self, max_digits: usize) -> Option<u32> {
        let (number, digit_count) = self.parse_digits(max_digits.min(MAX_FRACTION_DIGITS))?;
        Some(number * 10_u32.pow((MAX_FRACTION_DIGITS - digit_count) as u32))
    }

    /// Parses one of `names` or its three-letter abbreviation, and returns its one-based index.
    pub(super) fn parse_name(&mut self, names: &[&str]) -> Option<u32> {
        if !self
            .remaining
            .starts_with(|c: char| c.is_ascii_alphabetic())
        {
            return None;
        }
        names
            .iter()
            .position(|name| self.consume_prefix(name) || self.consume_prefix(&name[..3]))
            .map(|index| index as u32 + 1)
    }

    /// Parses `AM` or `PM`, and returns the number of hours to add.
    pub(super) fn parse_am_pm(&mut self) -> Option<u32> {
        self.consume_any_prefix(&["AM", "PM"])
            .map(|marker| if marker == "PM" { 12 } else { 0 })
    }

    /// Parses an offset such as `Z`, `UTC`, `+02`, `-0330` or `GMT+8`, in seconds.
    pub(super) fn parse_utc_offset(&mut self) -> Option<i32> {
        let utc_name = self.consume_any_prefix(&["Z", "UTC", "GMT"]);
        let Some(sign) = self.consume_any_prefix(&["+", "-"]) else {
            return utc_name.map(|_| 0);
        };
        let hours = self
            .parse_number(2)
            .filter(|&hours| hours <= MAX_OFFSET_HOURS)?;
        let mut seconds = hours * 3600;
        for unit_seconds in [60, 1] {
            if self.consume_prefix(":") || self.remaining.starts_with(|c: char| c.is_ascii_digit())
            {
                seconds += self.parse_fixed_width(2).filter(|&count| count < 60)? * unit_seconds;
            }
        }
        Some(seconds as i32 * if sign == "-" { -1 } else { 1 })
    }
}
