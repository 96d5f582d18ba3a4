//! Keyset pagination. The binary protocol is used because it transmits cursor values exactly.

use async_trait::async_trait;
use mysql_async::consts::{ColumnFlags, ColumnType};
use mysql_async::prelude::Queryable;
use mysql_async::{Column, Conn, Value};
use tunnel_types::{Result, error, quote_text};

use super::connection::{
    BINARY_CHARACTER_SET, connect, convert_error, quote_identifier, run_command,
};
use crate::address::DatabaseAddress;
use crate::cursor::CursorValue;
use crate::query::{
    KeysetEngine, KeysetQuery, RowVisitor, StatementTemplate, build_parameterized_query_error,
};

const MAX_DECIMAL_SCALE: u8 = 30;
const BEGIN_TRANSACTION: &str = "START TRANSACTION READ ONLY";
/// ORDER BY compares only the first `max_sort_length` bytes of a string, 1024 by default. MariaDB
/// executes the first comment and MySQL the second, and both apply to one statement.
const SELECT_WITH_SORT_LENGTH: &str = "/*M! SET STATEMENT max_sort_length = 16384 FOR */ \
    SELECT /*+ SET_VAR(max_sort_length = 16384) */";

pub(crate) struct MySqlConnection {
    connection: Conn,
}

impl MySqlConnection {
    pub(crate) async fn open(address: &DatabaseAddress) -> Result<Self> {
        let connection = connect(address).await?;
        Ok(Self { connection })
    }
}

#[async_trait]
impl KeysetEngine for MySqlConnection {
    async fn begin_transaction(&mut self) -> Result<()> {
        run_command(&mut self.connection, BEGIN_TRANSACTION).await
    }

    async fn roll_back_transaction(&mut self) -> Result<()> {
        run_command(&mut self.connection, "ROLLBACK").await
    }

    async fn prepare_template(&mut self, query: &KeysetQuery) -> Result<StatementTemplate> {
        prepare_template(&mut self.connection, query).await
    }

    async fn visit_rows(
        &mut self,
        statement: &str,
        parameter: Option<&CursorValue>,
        visit_row: RowVisitor<'_>,
    ) -> Result<()> {
        let parameters = Vec::from_iter(parameter.map(encode_cursor));
        let mut rows = self
            .connection
            .exec_iter(statement, parameters)
            .await
            .map_err(convert_error)?;
        while let Some(mut row) = rows.next().await.map_err(convert_error)? {
            let cursor = row.take(1).and_then(decode_cursor);
            let value = match row.as_ref(0) {
                Some(Value::Bytes(value)) => value.as_slice(),
                _ => &[],
            };
            visit_row(value, cursor)?;
        }
        Ok(())
    }
}

async fn prepare_template(connection: &mut Conn, query: &KeysetQuery) -> Result<StatementTemplate> {
    let subquery = query.to_subquery();
    let statement = connection
        .prep(format!("SELECT * FROM {subquery}"))
        .await
        .map_err(convert_error)?;
    if statement.num_params() > 0 {
        return Err(build_parameterized_query_error());
    }
    let columns = statement.columns();
    let names: Vec<_> = columns.iter().map(Column::name_str).collect();
    let names: Vec<&str> = names.iter().map(AsRef::as_ref).collect();
    let value_index = query.value_column.find_index(&names)?;
    let cursor_index = query.cursor_column.find_index(&names)?;
    let placeholder = choose_placeholder(connection, &columns[cursor_index]).await?;
    let value = format!("q.{}", quote_identifier(names[value_index]));
    let cursor = format!("q.{}", quote_identifier(names[cursor_index]));
    Ok(StatementTemplate {
        select: format!("{SELECT_WITH_SORT_LENGTH} CONCAT({value}), {cursor} FROM {subquery}"),
        cursor,
        placeholder,
    })
}

/// Returns a placeholder whose comparison with `cursor` agrees with the column's sort order, or
/// an error for a type that has none.
async fn choose_placeholder(connection: &mut Conn, cursor: &Column) -> Result<String> {
    use ColumnType::*;
    let unsupported = |description: &str| {
        Err(error!(
            Invalid,
            "the cursor column {} is {description}; paginate by another column, such as the primary key",
            quote_text(&cursor.name_str())
        ))
    };
    let enum_flags = ColumnFlags::ENUM_FLAG | ColumnFlags::SET_FLAG;
    if cursor.flags().intersects(enum_flags) {
        return unsupported("an ENUM or SET, whose sort order differs from its comparison order");
    }
    match cursor.column_type() {
        MYSQL_TYPE_NEWDECIMAL => {
            let scale = cursor.decimals().min(MAX_DECIMAL_SCALE);
            Ok(format!("CAST(? AS DECIMAL(65,{scale}))"))
        }
        MYSQL_TYPE_STRING | MYSQL_TYPE_VAR_STRING
            if cursor.character_set() == BINARY_CHARACTER_SET =>
        {
            Ok("CAST(? AS BINARY)".into())
        }
        MYSQL_TYPE_TIMESTAMP if !has_fixed_utc_offset(connection).await? => {
            unsupported("a TIMESTAMP in a time zone where local times may repeat")
        }
        MYSQL_TYPE_TIME | MYSQL_TYPE_BIT | MYSQL_TYPE_JSON | MYSQL_TYPE_GEOMETRY => {
            unsupported("a TIME, BIT, JSON or GEOMETRY, which cannot be paginated exactly")
        }
        _ => Ok("?".into()),
    }
}

async fn has_fixed_utc_offset(connection: &mut Conn) -> Result<bool> {
    let time_zone: Option<String> = connection
        .query_first("SELECT IF(@@time_zone = 'SYSTEM', @@system_time_zone, @@time_zone)")
        .await
        .map_err(convert_error)?;
    Ok(time_zone.is_some_and(|zone| zone == "UTC" || zone.starts_with(['+', '-'])))
}

fn encode_cursor(cursor: &CursorValue) -> Value {
    match cursor {
        CursorValue::Int(number) => Value::Int(*number),
        CursorValue::Unsigned(number) => Value::UInt(*number),
        CursorValue::Float(bits) => Value::Double(f64::from_bits(*bits)),
        CursorValue::Bytes(bytes) => Value::Bytes(bytes.clone()),
    }
}

fn decode_cursor(value: Value) -> Option<CursorValue> {
    Some(match value {
        Value::Int(number) => CursorValue::Int(number),
        Value::UInt(number) => CursorValue::Unsigned(number),
        Value::Float(number) => CursorValue::Float(f64::from(number).to_bits()),
        Value::Double(number) => CursorValue::Float(number.to_bits()),
        Value::Bytes(bytes) => CursorValue::Bytes(bytes),
        Value::Date(..) => CursorValue::Bytes(value.as_sql(true).trim_matches('\'').into()),
        Value::NULL | Value::Time(..) => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cursor_values_round_trip_exactly() {
        for value in [
            Value::Int(i64::MIN),
            Value::UInt(u64::MAX),
            Value::Double(0.1 + 0.2),
            Value::Bytes(vec![0, 255]),
        ] {
            assert_eq!(encode_cursor(&decode_cursor(value.clone()).unwrap()), value);
        }
        assert_eq!(
            decode_cursor(Value::Date(2020, 1, 2, 3, 4, 5, 6)),
            Some(CursorValue::Bytes(b"2020-01-02 03:04:05.000006".into()))
        );
        assert_eq!(decode_cursor(Value::NULL), None);
    }
}
