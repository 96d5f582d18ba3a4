//! A pull parser for the XML of a workbook. It accepts any fragment that starts at a tag, ignores
//! namespace prefixes, and supports no document type definition.

use std::borrow::Cow;

use tunnel_types::{Error, error};

/// The length of an escape such as `_x000D_`.
const ESCAPE_BYTES: usize = 7;

/// What is wrong with a part of a workbook.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct MalformedXml(pub(super) &'static str);

pub(super) type XmlResult<T> = Result<T, MalformedXml>;

pub(super) const UNEXPECTED_END: MalformedXml = MalformedXml("an XML element is not closed");

impl From<MalformedXml> for Error {
    fn from(MalformedXml(reason): MalformedXml) -> Self {
        error!(
            BadData,
            "the workbook is corrupt ({reason}); open it in Excel and save it again"
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TagKind {
    Start,
    /// As in `<c/>`.
    Empty,
    End,
}

#[derive(Clone, Copy)]
pub(super) struct Tag<'a> {
    pub(super) kind: TagKind,
    /// The name without its prefix.
    pub(super) name: &'a [u8],
    attribute_text: &'a str,
}

impl<'a> Tag<'a> {
    /// Returns whether the tag starts an element `name`, which may be empty.
    #[inline(always)]
    pub(super) fn opens(&self, name: &str) -> bool {
        self.kind != TagKind::End && self.name == name.as_bytes()
    }

    /// Yields each attribute's name without its prefix, and its value with its entities.
    #[inline(always)]
    pub(super) fn iter_attributes(&self) -> impl Iterator<Item = (&'a [u8], &'a str)> + use<'a> {
        let text = self.attribute_text;
        let bytes = text.as_bytes();
        let mut offset = 0;
        std::iter::from_fn(move || {
            let mut name_start = offset;
            let mut name_end = offset;
            let quote = loop {
                let byte = *bytes.get(offset)?;
                offset += 1;
                match byte {
                    b'"' | b'\'' => break byte,
                    b'=' | b':' | ..=b' ' => {}
                    // The last word before the quote is the name.
                    _ if name_end + 1 == offset => name_end = offset,
                    _ => {
                        name_start = offset - 1;
                        name_end = offset;
                    }
                }
            };
            let value_start = offset;
            let value_end = offset + bytes[offset..].iter().position(|&byte| byte == quote)?;
            offset = value_end + 1;
            Some((&bytes[name_start..name_end], &text[value_start..value_end]))
        })
    }

    /// Returns the decoded value of an attribute, which is empty if the tag lacks it.
    pub(super) fn decode_attribute(&self, name: &str) -> XmlResult<String> {
        let mut value = String::new();
        if let Some((_, text)) = self
            .iter_attributes()
            .find(|(key, _)| *key == name.as_bytes())
        {
            append_decoded_text(text, &mut value)?;
        }
        Ok(value)
    }
}

pub(super) struct XmlReader<'a> {
    text: &'a str,
    offset: usize,
}

impl<'a> XmlReader<'a> {
    /// Starts at `offset`, which must not be inside a tag.
    pub(super) fn new(text: &'a str, offset: usize) -> Self {
        Self { text, offset }
    }

    pub(super) fn offset(&self) -> usize {
        self.offset
    }

    /// Returns the next tag, skipping any text, or `None` at the end.
    #[inline(always)]
    pub(super) fn read_tag(&mut self) -> XmlResult<Option<Tag<'a>>> {
        let bytes = self.text.as_bytes();
        let is_end_tag = loop {
            match bytes[self.offset..] {
                [] => return Ok(None),
                [b'<', b'!' | b'?', ..] => drop(self.read_special_markup()?),
                [b'<', next_byte, ..] => break next_byte == b'/',
                [b'<'] => return Err(UNEXPECTED_END),
                _ => self.offset = self.find_markup(),
            }
        };
        let mut name_start = self.offset + 1 + usize::from(is_end_tag);
        let mut name_end = name_start;
        loop {
            match *bytes.get(name_end).ok_or(UNEXPECTED_END)? {
                b'>' | b'/' | ..=b' ' => break,
                b':' => name_start = name_end + 1,
                _ => {}
            }
            name_end += 1;
        }
        let mut tag_end = name_end;
        loop {
            match *bytes.get(tag_end).ok_or(UNEXPECTED_END)? {
                b'>' => break,
                quote @ (b'"' | b'\'') => {
                    let value_length = bytes[tag_end + 1..].iter().position(|&byte| byte == quote);
                    tag_end += value_length.ok_or(UNEXPECTED_END)? + 2;
                }
                _ => tag_end += 1,
            }
        }
        self.offset = tag_end + 1;
        let kind = if is_end_tag {
            TagKind::End
        } else if bytes[tag_end - 1] == b'/' {
            TagKind::Empty
        } else {
            TagKind::Start
        };
        Ok(Some(Tag {
            kind,
            name: &bytes[name_start..name_end],
            attribute_text: &self.text[name_end..tag_end],
        }))
    }

    /// Returns the next descendant of the open element `parent_name`, or `None` after its end tag.
    #[inline(always)]
    pub(super) fn read_descendant(&mut self, parent_name: &str) -> XmlResult<Option<Tag<'a>>> {
        loop {
            // Most end tags have no prefix, and follow immediately.
            if self.consume_end_tag(parent_name) {
                return Ok(None);
            }
            let tag = self.read_tag()?.ok_or(UNEXPECTED_END)?;
            if tag.kind != TagKind::End {
                return Ok(Some(tag));
            }
            if tag.name == parent_name.as_bytes() {
                return Ok(None);
            }
        }
    }

    #[inline(always)]
    fn consume_end_tag(&mut self, name: &str) -> bool {
        let is_match = self.text.as_bytes()[self.offset..]
            .strip_prefix(b"</")
            .and_then(|rest| rest.strip_prefix(name.as_bytes()))
            .is_some_and(|rest| rest.starts_with(b">"));
        if is_match {
            self.offset += name.len() + 3;
        }
        is_match
    }

    /// Returns the decoded content of the element `name` that `tag` opens, and consumes its end tag.
    #[inline(always)]
    pub(super) fn read_content(&mut self, tag: Tag, name: &str) -> XmlResult<Cow<'a, str>> {
        if tag.kind == TagKind::Empty {
            return Ok("".into());
        }
        let start = self.offset;
        let length = memchr::memchr3(b'<', b'&', b'\r', &self.text.as_bytes()[start..]);
        self.offset += length.ok_or(UNEXPECTED_END)?;
        let plain_text = &self.text[start..self.offset];
        if self.consume_end_tag(name) {
            Ok(plain_text.into())
        } else {
            self.read_remaining_content(plain_text.into())
                .map(Cow::Owned)
        }
    }

    /// Appends text, entities and CDATA sections to `content`, up to an end tag.
    fn read_remaining_content(&mut self, mut content: String) -> XmlResult<String> {
        loop {
            let markup_offset = self.find_markup();
            append_decoded_text(&self.text[self.offset..markup_offset], &mut content)?;
            self.offset = markup_offset;
            if !matches!(self.text.as_bytes()[self.offset..], [b'<', b'!' | b'?', ..]) {
                break;
            }
            append_normalized_lines(self.read_special_markup()?, &mut content);
        }
        match self.read_tag()? {
            Some(tag) if tag.kind == TagKind::End => Ok(content),
            _ => Err(UNEXPECTED_END),
        }
    }

    /// Returns the text of the string element `name` that `tag` opens: that of its runs, without
    /// phonetic guides.
    #[inline(always)]
    pub(super) fn read_rich_text(&mut self, tag: Tag, name: &str) -> XmlResult<Cow<'a, str>> {
        let mut text = Cow::Borrowed("");
        if tag.kind == TagKind::Empty {
            return Ok(text);
        }
        while let Some(child) = self.read_descendant(name)? {
            if child.opens("t") {
                let run = decode_escapes(self.read_content(child, "t")?);
                if text.is_empty() {
                    text = run;
                } else {
                    text.to_mut().push_str(&run);
                }
            } else if child.opens("rPh") && child.kind == TagKind::Start {
                while self.read_descendant("rPh")?.is_some() {}
            }
        }
        Ok(text)
    }

    /// Returns the offset of the next `<`, or of the end.
    fn find_markup(&self) -> usize {
        let length = memchr::memchr(b'<', &self.text.as_bytes()[self.offset..]);
        length.map_or(self.text.len(), |length| self.offset + length)
    }

    /// Consumes a comment, a processing instruction or a CDATA section, and returns its character data.
    #[cold]
    fn read_special_markup(&mut self) -> XmlResult<&'a str> {
        let rest = &self.text[self.offset..];
        for (opening, closing) in [("<![CDATA[", "]]>"), ("<!--", "-->"), ("<?", "?>")] {
            if let Some(body) = rest.strip_prefix(opening) {
                let (content, _) = body.split_once(closing).ok_or(UNEXPECTED_END)?;
                self.offset += opening.len() + content.len() + closing.len();
                return Ok(if closing == "]]>" { content } else { "" });
            }
        }
        Err(MalformedXml("it has a document type definition"))
    }
}

/// Appends `text` with each CRLF and CR replaced by LF, as XML requires.
fn append_normalized_lines(text: &str, output: &mut String) {
    let mut lines = text.split('\r');
    output.extend(lines.next());
    for line in lines {
        output.push('\n');
        output.push_str(line.strip_prefix('\n').unwrap_or(line));
    }
}

fn append_decoded_text(text: &str, output: &mut String) -> XmlResult<()> {
    let mut parts = text.split('&');
    append_normalized_lines(parts.next().unwrap_or_default(), output);
    for part in parts {
        let (character, rest) = part
            .split_once(';')
            .and_then(|(entity, rest)| Some((decode_entity(entity)?, rest)))
            .ok_or(MalformedXml("it has an unknown XML entity"))?;
        output.push(character);
        append_normalized_lines(rest, output);
    }
    Ok(())
}

fn decode_entity(entity: &str) -> Option<char> {
    match entity {
        "amp" => Some('&'),
        "lt" => Some('<'),
        "gt" => Some('>'),
        "quot" => Some('"'),
        "apos" => Some('\''),
        _ => char::from_u32(match entity.strip_prefix("#x") {
            Some(digits) => u32::from_str_radix(digits, 16).ok()?,
            None => entity.strip_prefix('#')?.parse().ok()?,
        }),
    }
}

/// Decodes each `_xHHHH_`, with which Excel writes a UTF-16 code unit that XML cannot hold.
#[inline]
pub(super) fn decode_escapes(text: Cow<str>) -> Cow<str> {
    if !text.as_bytes().array_windows().any(|pair| pair == b"_x") {
        return text;
    }
    let mut decoded = String::new();
    let mut rest = &*text;
    while let Some(offset) = rest.find("_x") {
        decoded.push_str(&rest[..offset]);
        rest = &rest[offset..];
        let code_units = [0, ESCAPE_BYTES].into_iter().map_while(|start| {
            let digits = rest
                .get(start..start + ESCAPE_BYTES)?
                .strip_prefix("_x")?
                .strip_suffix('_')?;
            u16::from_str_radix(digits, 16)
                .ok()
                .filter(|_| !digits.starts_with('+'))
        });
        let (character, length) = match char::decode_utf16(code_units).next() {
            Some(Ok(character)) => (character, character.len_utf16() * ESCAPE_BYTES),
            Some(Err(_)) | None => ('_', 1),
        };
        decoded.push(character);
        rest = &rest[length..];
    }
    (decoded + rest).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_string(xml: &str) -> XmlResult<Cow<'_, str>> {
        let mut reader = XmlReader::new(xml, 0);
        let tag = reader.read_tag()?.ok_or(UNEXPECTED_END)?;
        reader.read_rich_text(tag, "si")
    }

    #[test]
    fn strings_are_decoded() {
        for (xml, expected) in [
            ("<si/>", ""),
            ("<?xml version='1.0'?><x:si><x:t> a </x:t></x:si>", " a "),
            ("<si><t>&lt;&#65;&#x5317;&amp;amp;</t></si>", "<A北&amp;"),
            ("<si><t>a\r\nb&#13;_x000D_</t></si>", "a\nb\r\r"),
            (
                "<si><t>_x005F_x0041_ _xD83D__xDE00_ _x12</t></si>",
                "_x0041_ 😀 _x12",
            ),
            ("<si><t>a<!-- b --><![CDATA[<c>&]]></t ></si>", "a<c>&"),
            (
                "<si><r><rPr><b/></rPr><t>a</t></r> <r><t>b</t></r></si>",
                "ab",
            ),
            (
                "<si><t>東京</t><rPh sb=\"0\"><t>とうきょう</t></rPh></si>",
                "東京",
            ),
        ] {
            assert_eq!(read_string(xml), Ok(expected.into()));
        }
    }

    #[test]
    fn malformed_xml_is_an_error() {
        for xml in [
            "<",
            "<si",
            "<si a='>",
            "<si><t>a",
            "<si><t>&x;</t></si>",
            "<!DOCTYPE si><si/>",
        ] {
            assert!(read_string(xml).is_err(), "{xml}");
        }
    }

    #[test]
    fn attributes_may_have_prefixes_spaces_and_either_quote() {
        let tag = XmlReader::new("<s r:id = 'a>\"' name=\"b &amp; c\"/>", 0).read_tag();
        let tag = tag.unwrap().unwrap();
        assert_eq!(tag.kind, TagKind::Empty);
        assert_eq!(tag.decode_attribute("id").unwrap(), "a>\"");
        assert_eq!(tag.decode_attribute("name").unwrap(), "b & c");
        assert_eq!(tag.decode_attribute("state").unwrap(), "");
    }
}
