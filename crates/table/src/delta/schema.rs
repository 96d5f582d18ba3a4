//! Conversion between a [`Schema`] and the JSON schema in Delta's `metaData` action.

use serde_json::{Value, json};
use tunnel_types::{
    Column, Error, ErrorKind, Result, Schema, TableName, TimestampKind, Type, bail,
};

use super::actions::{Metadata, StringMap};

/// The field metadata key for a SQL type that Delta's type cannot express, such as `VARCHAR(10)`.
const SQL_TYPE_KEY: &str = "tunnel.type";
/// The field metadata key for [`Column::is_type_inferred`].
const TYPE_INFERRED_KEY: &str = "tunnel.typeInferred";
/// The field metadata key for [`Column::json_key`].
const JSON_KEY_KEY: &str = "tunnel.jsonKey";
/// The field metadata key for [`Column::is_json`].
const IS_JSON_KEY: &str = "tunnel.json";
const COMMENT_KEY: &str = "comment";
/// The field metadata keys that a [`Column`] determines.
pub(super) const COLUMN_METADATA_KEYS: [&str; 5] = [
    SQL_TYPE_KEY,
    COMMENT_KEY,
    TYPE_INFERRED_KEY,
    JSON_KEY_KEY,
    IS_JSON_KEY,
];
pub(super) const TYPE_CHANGES_KEY: &str = "delta.typeChanges";
pub(super) const FIELD_ID_KEY: &str = "delta.columnMapping.id";
pub(super) const PHYSICAL_NAME_KEY: &str = "delta.columnMapping.physicalName";

/// Delta's type of a column that is always NULL. Tunnel reads it as a STRING.
pub(super) const VOID_TYPE: &str = "void";

/// Delta's names for primitive types. A repeated name is parsed as its first type.
const PRIMITIVE_TYPES: [(&str, Type); 13] = [
    ("boolean", Type::Boolean),
    ("byte", Type::TinyInt),
    ("short", Type::SmallInt),
    ("integer", Type::Int),
    ("long", Type::BigInt),
    ("float", Type::Float),
    ("double", Type::Double),
    ("string", Type::STRING),
    ("binary", Type::Binary),
    ("date", Type::Date),
    ("timestamp", Type::Timestamp(TimestampKind::Instant)),
    ("timestamp_ntz", Type::Timestamp(TimestampKind::Ntz)),
    ("timestamp_ntz", Type::Timestamp(TimestampKind::DateTime)),
];

/// Returns the schema that `metadata` declares, given its `fields`.
pub(super) fn parse_schema(metadata: &Metadata, fields: &[Value]) -> Schema {
    Schema {
        columns: fields.iter().map(parse_column).collect(),
        partition_columns: metadata.partition_columns.clone(),
        comment: metadata.description.clone().unwrap_or_default(),
    }
}

/// Returns the metadata of a new table.
pub(crate) fn build_metadata(
    table_id: &str,
    name: &TableName,
    schema: &Schema,
    now_millis: i64,
) -> Metadata {
    Metadata {
        id: table_id.into(),
        name: Some(name.table().into()),
        description: Some(schema.comment.clone()).filter(|comment| !comment.is_empty()),
        format: json!({"provider": "parquet", "options": {}}),
        schema_string: format_schema_string(schema.columns.iter().map(serialize_column)),
        partition_columns: schema.partition_columns.clone(),
        configuration: Some(StringMap::new()),
        created_time: Some(now_millis),
    }
}

/// Returns the JSON of each column.
pub(super) fn parse_fields(metadata: &Metadata) -> Result<Vec<Value>> {
    const CONTEXT: &str = "the table's log has an invalid schemaString";
    let mut schema: Value = serde_json::from_str(&metadata.schema_string)
        .map_err(|cause| Error::from_source(ErrorKind::Damaged, CONTEXT, cause))?;
    match schema.get_mut("fields").map(Value::take) {
        Some(Value::Array(fields)) if fields.iter().all(Value::is_object) => Ok(fields),
        _ => bail!(Damaged, "{CONTEXT}: it has no array of fields"),
    }
}

fn parse_column(field: &Value) -> Column {
    let name = field["name"].as_str().unwrap_or_default();
    let delta_type = parse_type(&field["type"]);
    // The annotation is stale if another engine has changed the column's type.
    let sql_type = field["metadata"][SQL_TYPE_KEY]
        .as_str()
        .and_then(|text| text.parse().ok())
        .filter(|sql_type| serialize_type(sql_type) == serialize_type(&delta_type));
    let comment = field["metadata"][COMMENT_KEY].as_str().unwrap_or_default();
    Column {
        name: name.into(),
        data_type: sql_type.unwrap_or(delta_type),
        nullable: field["nullable"] != false,
        comment: comment.into(),
        is_type_inferred: field["metadata"][TYPE_INFERRED_KEY] == true,
        json_key: field["metadata"][JSON_KEY_KEY].as_str().map(Into::into),
        is_json: field["metadata"][IS_JSON_KEY] == true,
    }
}

/// Returns `None` for a type that Tunnel lacks.
pub(super) fn parse_primitive_type(type_name: &str) -> Option<Type> {
    if type_name.starts_with("decimal") {
        return type_name.parse().ok();
    }
    if type_name == VOID_TYPE {
        return Some(Type::STRING);
    }
    let mut entries = PRIMITIVE_TYPES.into_iter();
    entries.find_map(|(name, data_type)| (name == type_name).then_some(data_type))
}

/// A type that Tunnel lacks becomes BINARY. It makes the table unreadable, but not impossible to load.
pub(super) fn parse_type(node: &Value) -> Type {
    let parse_child = |key: &str| Box::new(parse_type(&node[key]));
    let parse_field = |field: &Value| {
        let name = field["name"].as_str().unwrap_or_default();
        (name.to_owned(), parse_type(&field["type"]))
    };
    match (node["type"].as_str(), node["fields"].as_array()) {
        (Some("array"), _) => Type::Array(parse_child("elementType")),
        (Some("map"), _) => Type::Map(parse_child("keyType"), parse_child("valueType")),
        (Some("struct"), Some(fields)) => Type::Struct(fields.iter().map(parse_field).collect()),
        _ => node
            .as_str()
            .and_then(parse_primitive_type)
            .unwrap_or(Type::Binary),
    }
}

pub(crate) fn format_schema_string(fields: impl Iterator<Item = Value>) -> String {
    json!({"type": "struct", "fields": fields.collect::<Value>()}).to_string()
}

pub(super) fn serialize_column(column: &Column) -> Value {
    let delta_type = serialize_type(&column.data_type);
    let mut metadata = json!({});
    if parse_type(&delta_type) != column.data_type {
        metadata[SQL_TYPE_KEY] = json!(column.data_type);
    }
    if !column.comment.is_empty() {
        metadata[COMMENT_KEY] = json!(column.comment);
    }
    if column.is_type_inferred {
        metadata[TYPE_INFERRED_KEY] = json!(true);
    }
    if column.is_json {
        metadata[IS_JSON_KEY] = json!(true);
    }
    if let Some(json_key) = &column.json_key {
        metadata[JSON_KEY_KEY] = json!(json_key);
    }
    json!({"name": column.name, "type": delta_type, "nullable": column.nullable, "metadata": metadata})
}

/// Returns the JSON of a struct's field.
pub(super) fn serialize_field(name: &str, data_type: &Type) -> Value {
    json!({"name": name, "type": serialize_type(data_type), "nullable": true, "metadata": {}})
}

pub(super) fn serialize_type(data_type: &Type) -> Value {
    match data_type {
        Type::Decimal { precision, scale } => json!(format!("decimal({precision},{scale})")),
        Type::Array(element_type) => json!({
            "type": "array",
            "elementType": serialize_type(element_type),
            "containsNull": true,
        }),
        Type::Map(key_type, value_type) => json!({
            "type": "map",
            "keyType": serialize_type(key_type),
            "valueType": serialize_type(value_type),
            "valueContainsNull": true,
        }),
        Type::Struct(fields) => {
            let fields = fields
                .iter()
                .map(|(name, field_type)| serialize_field(name, field_type));
            json!({"type": "struct", "fields": fields.collect::<Value>()})
        }
        primitive_type => {
            let entry = PRIMITIVE_TYPES
                .into_iter()
                .find(|(_, candidate)| candidate == primitive_type);
            // Only VARCHAR and CHAR have no entry.
            json!(entry.map_or("string", |(name, _)| name))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_fixtures::{build_schema, build_table_name};

    #[test]
    fn every_type_round_trips() {
        let mut schema = build_schema();
        let sql_types = "BOOLEAN TINYINT SMALLINT INT FLOAT DOUBLE DECIMAL(20,4) VARCHAR(5) CHAR(2) BINARY DATE \
            DATETIME TIMESTAMP TIMESTAMP_NTZ ARRAY<VARCHAR(3)> MAP<STRING,INT> STRUCT<a:INT,b:ARRAY<DATE>>";
        for (index, sql_type) in sql_types.split_whitespace().enumerate() {
            schema
                .columns
                .push(Column::new(format!("c{index}"), sql_type.parse().unwrap()));
        }
        schema.columns[0].nullable = false;
        schema.columns[0].comment = "key".into();
        schema.columns[2].is_type_inferred = true;
        schema.columns[2].is_json = true;
        schema.columns[3].json_key = Some("C0".into());
        schema.comment = "sales".into();
        let metadata = build_metadata("id", &build_table_name(), &schema, 0);
        let fields = parse_fields(&metadata).unwrap();
        assert_eq!(parse_schema(&metadata, &fields), schema);
    }

    #[test]
    fn sql_type_annotation_counts_only_while_the_delta_type_matches() {
        let mut field = serialize_column(&Column::new("code", "VARCHAR(5)".parse().unwrap()));
        let expected = r#"{"name":"code","type":"string","nullable":true,"metadata":{"tunnel.type":"VARCHAR(5)"}}"#;
        assert_eq!(field.to_string(), expected);
        field["type"] = json!("long");
        assert_eq!(parse_column(&field).data_type, Type::BigInt);
    }
}
