//! Reads keys from a database query, one page at a time.
//!
//! A full page may end among rows that share a cursor value. Those rows are therefore dropped from
//! the page and read by a separate statement, and the next page starts after that value. Rows with
//! a NULL cursor are read the same way, after the last page.

use tunnel_database::{
    CursorValue, DatabaseAddress, KeysetQuery, KeysetReader, PAGE_ROW_COUNT, ResultColumn, Row,
};
use tunnel_types::{Result, bail, quote_text};

use crate::delete::batch::KeyBatcher;
use crate::delete::options::KeyQuery;
use crate::delete::summary::SourcePosition;

pub(super) async fn read_keys(
    mut batcher: KeyBatcher,
    key_query: KeyQuery,
    start: SourcePosition,
) -> Result<()> {
    let mut reader = create_reader(&key_query)?;
    let mut start_after = match start {
        SourcePosition::Cursor(cursor) => Some(cursor),
        SourcePosition::Start | SourcePosition::Records { .. } => None,
    };
    let cursor_range = CursorRange::fetch(&mut reader).await?;
    loop {
        let page = reader.fetch_page(start_after.as_ref()).await?;
        let boundary = find_page_boundary(&page);
        for row in page.iter().filter(|row| row.cursor != boundary) {
            push_key(&mut batcher, &row.value).await?;
        }
        let mut boundary_keys = reader.fetch_values_at(boundary.as_ref()).await?;
        while let Some(key) = boundary_keys.read_value()? {
            push_key(&mut batcher, key).await?;
        }
        let Some(boundary) = boundary else {
            return batcher.flush().await;
        };
        if start_after.as_ref() == Some(&boundary) {
            bail!(
                Unsupported,
                "the cursor column {} does not advance; paginate by an integer or text column",
                quote_text(&key_query.cursor_column)
            );
        }
        // Flush now, so that keys of the next page are not counted at this position.
        let fraction = cursor_range.and_then(|range| range.estimate_fraction(&boundary));
        let position = SourcePosition::Cursor(boundary.clone());
        batcher.flush_at(position, fraction).await?;
        start_after = Some(boundary);
    }
}

fn create_reader(key_query: &KeyQuery) -> Result<KeysetReader> {
    let address = DatabaseAddress::parse(&key_query.url, key_query.password.clone())
        .map_err(|error| error.with_context("invalid `from_db`"))?;
    let query = KeysetQuery {
        sql: key_query.query.clone(),
        value_column: ResultColumn {
            name: key_query.key_column.clone(),
            parameter: "key",
        },
        cursor_column: ResultColumn {
            name: key_query.cursor_column.clone(),
            parameter: "cursor",
        },
    };
    Ok(KeysetReader::new(address, query))
}

/// Returns the last cursor value of a full page, or `None` for the last page.
fn find_page_boundary(page: &[Row]) -> Option<CursorValue> {
    let last_row = page.last().filter(|_| page.len() == PAGE_ROW_COUNT)?;
    last_row.cursor.clone()
}

async fn push_key(batcher: &mut KeyBatcher, key: &[u8]) -> Result<()> {
    batcher.push_key(key, None, None);
    if batcher.is_full() {
        batcher.flush().await?;
    }
    Ok(())
}

/// The bounds of a numeric cursor column, for progress estimates.
#[derive(Clone, Copy)]
struct CursorRange {
    min: f64,
    max: f64,
}

impl CursorRange {
    /// Returns `None` if the result is empty or the cursor is not numeric.
    async fn fetch(reader: &mut KeysetReader) -> Result<Option<Self>> {
        let to_number = |row: Row| row.cursor?.to_f64();
        let first_row = reader.fetch_page(None).await?.into_iter().next();
        let last_row = reader.fetch_last_row().await?;
        let min = first_row.and_then(to_number);
        let max = last_row.and_then(to_number);
        Ok(min.zip(max).map(|(min, max)| Self { min, max }))
    }

    fn estimate_fraction(self, cursor: &CursorValue) -> Option<f64> {
        Some((cursor.to_f64()? - self.min) / (self.max - self.min))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_full_page_has_a_boundary() {
        let make_row = |index| Row {
            value: Vec::new(),
            cursor: Some(CursorValue::Int(index as i64)),
        };
        let page: Vec<_> = (0..PAGE_ROW_COUNT).map(make_row).collect();
        assert_eq!(find_page_boundary(&page), Some(CursorValue::Int(9999)));
        assert_eq!(find_page_boundary(&page[1..]), None);
        assert_eq!(find_page_boundary(&[]), None);
    }
}
