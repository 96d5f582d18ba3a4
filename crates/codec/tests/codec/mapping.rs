//! Maps input fields to table columns.

use std::sync::Arc;

use tunnel_codec::mapping::{Destination, Mapping};
use tunnel_types::{Column, ErrorKind, Result, Schema, Target, Type};

/// Creates a destination in a table `(user_id INT NOT NULL, note STRING) PARTITIONED BY (p STRING)`.
fn create_destination(target: &str) -> Arc<Destination> {
    let id_column = Column {
        nullable: false,
        ..Column::new("user_id", Type::Int)
    };
    let schema = Schema {
        columns: vec![
            id_column,
            Column::new("note", Type::STRING),
            Column::new("p", Type::STRING),
        ],
        partition_columns: vec!["p".to_owned()],
        comment: Default::default(),
    };
    let target = target.parse::<Target>().unwrap().resolve(&schema).unwrap();
    Destination::new(&target, &schema).unwrap()
}

fn map_fields(field_names: &[&str], strict_schema: bool) -> Result<Vec<Option<usize>>> {
    let field_names: Vec<_> = field_names.iter().map(|&name| name.to_owned()).collect();
    let mapping = Mapping::by_name(&create_destination("t"), &field_names, &[], strict_schema)?;
    Ok(mapping.column_indexes)
}

#[test]
fn fields_match_columns_regardless_of_case_and_separators() {
    let column_indexes = map_fields(&["P", "User Id", "note"], true).unwrap();
    assert_eq!(column_indexes, [Some(2), Some(0), Some(1)]);
}

#[test]
fn non_strict_mapping_skips_extra_fields_and_nullable_columns() {
    assert_eq!(
        map_fields(&["extra", "user_id"], false).unwrap(),
        [None, Some(0)]
    );
}

#[test]
fn mismatched_fields_are_rejected() {
    let cases: [(&[&str], bool, &str); 5] = [
        (&["user_id", "note"], true, "t/p=VALUE"),
        (&["user_id", "note", "p", "extra"], true, r#"has "extra""#),
        (&["note"], false, r#"lacks "user_id""#),
        (
            &["user_id", "UserId"],
            false,
            "two fields map to column user_id",
        ),
        (&["extra"], false, "none of the input's fields"),
    ];
    for (field_names, strict_schema, expected_message) in cases {
        let error = map_fields(field_names, strict_schema).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::BadData);
        assert!(error.message().contains(expected_message), "{error}");
    }
}

#[test]
fn path_value_must_agree_with_the_target() {
    let path_values = [("p".to_owned(), Some("x".to_owned()))];
    let resolve_constants =
        |target| create_destination(target).resolve_constants(&path_values, true);
    let expected = [None, None, Some(Some("x".to_owned()))];
    assert_eq!(resolve_constants("t").unwrap(), expected);
    assert_eq!(resolve_constants("t/p=x").unwrap(), expected);
    assert_eq!(
        resolve_constants("t/p=y").unwrap_err().kind(),
        ErrorKind::BadData
    );
}
