//! Numbers in a spreadsheet's currency and accounting formats, such as `$1,234.50` and `(33.52)`.

const CURRENCY_SIGNS: [char; 13] = [
    '$', '€', '£', '¥', '￥', '₹', '₩', '₽', '₺', '₪', '₫', '₴', '฿',
];
const MINUS_SIGNS: [char; 2] = ['-', '\u{2212}'];

/// A number without its currency sign and parentheses.
#[derive(Debug, PartialEq, Eq)]
pub struct AccountingNumber {
    /// The number with a leading `-` if it is negative. Its separators are unchanged, and it may be
    /// malformed after its first character.
    pub number: String,
    /// The currency sign, if the text has one.
    pub currency_sign: Option<char>,
}

impl AccountingNumber {
    /// Parses trimmed `text`. Returns `None` unless it has a currency sign or parentheses around
    /// something that starts like a number.
    pub fn parse(text: &str) -> Option<Self> {
        let mut rest = text;
        // The sign may be outside or inside the parentheses, and before or after a minus.
        let outer_sign = consume_currency_sign(&mut rest);
        let parenthesized = rest
            .strip_prefix('(')
            .and_then(|rest| rest.strip_suffix(')'));
        let negated = parenthesized.or_else(|| rest.strip_prefix(MINUS_SIGNS));
        rest = negated.unwrap_or(rest).trim();
        let currency_sign = outer_sign.or_else(|| consume_currency_sign(&mut rest));
        let number = match (rest.as_bytes(), negated) {
            _ if currency_sign.is_none() && parenthesized.is_none() => return None,
            // The accounting format shows zero as `$ -`.
            ([], Some(_)) if parenthesized.is_none() => "0".into(),
            ([b'0'..=b'9' | b'.' | b',', ..], Some(_)) => format!("-{rest}"),
            ([b'0'..=b'9' | b'.' | b',', ..], None) => rest.into(),
            _ => return None,
        };
        Some(Self {
            number,
            currency_sign,
        })
    }
}

/// Removes a currency sign, and the whitespace next to it, from one end of `text`.
fn consume_currency_sign(text: &mut &str) -> Option<char> {
    let is_currency_sign = |character: &char| CURRENCY_SIGNS.contains(character);
    if let Some(sign) = text.chars().next().filter(is_currency_sign) {
        *text = text[sign.len_utf8()..].trim_start();
        return Some(sign);
    }
    let sign = text.chars().next_back().filter(is_currency_sign)?;
    *text = text[..text.len() - sign.len_utf8()].trim_end();
    Some(sign)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn currency_signs_and_parentheses_are_removed() {
        for (text, number, currency_sign) in [
            ("$1,234.50", "1,234.50", Some('$')),
            ("(33.52)", "-33.52", None),
            ("($5.00)", "-5.00", Some('$')),
            ("$ (5.00)", "-5.00", Some('$')),
            ("-£5", "-5", Some('£')),
            ("£-5", "-5", Some('£')),
            ("-1.234,50\u{a0}€", "-1.234,50", Some('€')),
            ("$ -", "0", Some('$')),
        ] {
            let expected = AccountingNumber {
                number: number.into(),
                currency_sign,
            };
            assert_eq!(AccountingNumber::parse(text), Some(expected), "{text}");
        }
    }

    #[test]
    fn other_text_is_declined() {
        for text in [
            "5", "-5", "-", "$", "()", "($)", "(-5)", "$$5", "(5", "$NaN",
        ] {
            assert_eq!(AccountingNumber::parse(text), None, "{text}");
        }
    }
}
