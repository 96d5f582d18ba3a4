use tunnel_predicate::Predicate;
use tunnel_table::schema_change::ColumnChange;
use tunnel_types::{
    Column, ErrorKind, PartitionSelector, PartitionTerm, Schema, TableName, Target, Type,
};

use super::{MAX_SQL_BYTES, MAX_STATEMENT_COUNT, parse_statements};
use crate::service::ddl::statement::{Projection, Query, Statement, WhereClause};

fn parse_single_statement(sql: &str) -> Statement {
    let mut statements = parse_statements(sql, "shop").unwrap();
    assert_eq!(statements.len(), 1, "{sql}");
    statements.remove(0)
}

fn build_table_name() -> TableName {
    TableName::new("shop", "orders").unwrap()
}

fn build_target(terms: &[(&str, Option<&str>)]) -> Target {
    let partition = terms.iter().map(|&(column, value)| PartitionTerm {
        column: column.into(),
        selector: PartitionSelector::Equals(value.map(String::from)),
    });
    Target {
        table: build_table_name(),
        partition: partition.collect(),
    }
}

#[test]
fn create_table_accepts_every_clause() {
    let statement = parse_single_statement(
        "create table if not exists orders (id BIGINT NOT NULL COMMENT 'key', region STRING NULL) \
         STORE cold PARTITIONED BY (region, day DATE) COMMENT 'sales' TBLPROPERTIES ('a' = 'b', c.d = true)",
    );
    let id_column = Column {
        nullable: false,
        comment: "key".into(),
        ..Column::new("id", Type::BigInt)
    };
    let schema = Schema {
        columns: vec![
            id_column,
            Column::new("region", Type::STRING),
            Column::new("day", Type::Date),
        ],
        partition_columns: vec!["region".into(), "day".into()],
        comment: "sales".into(),
    };
    let expected = Statement::CreateTable {
        name: build_table_name(),
        schema,
        primary_key: Vec::new(),
        store: "cold".into(),
        properties: vec![
            ("a".into(), Some("b".into())),
            ("c.d".into(), Some("true".into())),
        ],
        if_not_exists: true,
    };
    assert_eq!(statement, expected);
}

#[test]
fn primary_key_is_a_clause_or_follows_its_column() {
    for (columns, expected) in [
        ("a INT, b INT, PRIMARY KEY (b, a)", &["b", "a"][..]),
        ("a INT PRIMARY KEY NOT NULL COMMENT 'x', b INT", &["a"]),
        ("`primary` INT, key INT", &[]),
    ] {
        let statement = parse_single_statement(&format!("CREATE TABLE t ({columns})"));
        let Statement::CreateTable { primary_key, .. } = statement else {
            panic!("expected CREATE TABLE, found {statement:?}");
        };
        assert_eq!(primary_key, expected);
    }
}

#[test]
fn add_columns_has_optional_parentheses() {
    let expected = Statement::AddColumns {
        name: build_table_name(),
        columns: vec![Column::new("a", Type::Int), Column::new("b", Type::Date)],
        if_not_exists: false,
    };
    assert_eq!(
        parse_single_statement("ALTER TABLE orders ADD COLUMNS (a INT, b DATE)"),
        expected
    );
    assert_eq!(
        parse_single_statement("ALTER TABLE shop.orders ADD COLUMN a INT, b DATE"),
        expected
    );
}

#[test]
fn partition_clauses_become_targets() {
    let statement = parse_single_statement(
        "ALTER TABLE orders DROP IF EXISTS PARTITION (region='eu', hour=3), PARTITION (region IS NULL)",
    );
    let expected = Statement::DropPartitions {
        name: build_table_name(),
        targets: vec![
            build_target(&[("region", Some("eu")), ("hour", Some("3"))]),
            build_target(&[("region", None)]),
        ],
        if_exists: true,
    };
    assert_eq!(statement, expected);
}

#[test]
fn select_accepts_equality_filters_and_a_limit() {
    let statement = parse_single_statement(
        "SELECT id, total FROM orders WHERE region = 'eu' AND hour = 3 LIMIT 5",
    );
    let expected = Statement::Select(Query {
        name: build_table_name(),
        projection: Projection::Columns(vec!["id".into(), "total".into()]),
        filter: Some(WhereClause {
            target: Some(build_target(&[("region", Some("eu")), ("hour", Some("3"))])),
            predicate: Predicate::parse("region = 'eu' AND hour = 3"),
        }),
        limit: Some(5),
    });
    assert_eq!(statement, expected);
}

#[test]
fn where_clause_extends_to_the_next_clause() {
    for text in [
        "a = 1 OR b = '; LIMIT 1'",
        "a = NULL",
        "a = 1 AND (b > 1e3 OR `limit` IN (1, 2))",
        "é.b LIKE 'é%'",
    ] {
        let sql = format!("SELECT count(*) AS n FROM orders WHERE {text} LIMIT 1;");
        let expected = Statement::Select(Query {
            name: build_table_name(),
            projection: Projection::RowCount { alias: "n".into() },
            filter: Some(WhereClause {
                target: None,
                predicate: Predicate::parse(text),
            }),
            limit: Some(1),
        });
        assert_eq!(parse_single_statement(&sql), expected);
    }
}

#[test]
fn column_changes_accept_each_dialect() {
    let set_type = || ColumnChange::SetType {
        name: "a".into(),
        data_type: Type::BigInt,
    };
    let rename = || ColumnChange::Rename {
        name: "a".into(),
        new_name: "b".into(),
    };
    let drop_column = |name: &str| ColumnChange::Drop { name: name.into() };
    for (clause, changes) in [
        ("ALTER COLUMN a TYPE BIGINT", vec![set_type()]),
        ("ALTER a SET DATA TYPE BIGINT", vec![set_type()]),
        ("CHANGE COLUMN a TYPE BIGINT", vec![set_type()]),
        ("CHANGE COLUMN a a BIGINT", vec![set_type()]),
        ("CHANGE a b BIGINT", vec![set_type(), rename()]),
        ("CHANGE COLUMN a RENAME TO b", vec![rename()]),
        ("RENAME COLUMN a TO b", vec![rename()]),
        ("DROP COLUMN a", vec![drop_column("a")]),
        (
            "DROP COLUMNS (a, b)",
            vec![drop_column("a"), drop_column("b")],
        ),
    ] {
        let name = build_table_name();
        assert_eq!(
            parse_single_statement(&format!("ALTER TABLE orders {clause}")),
            Statement::AlterColumns { name, changes },
            "{clause}"
        );
    }
}

#[test]
fn unqualified_new_name_stays_in_the_table_project() {
    let expected = Statement::RenameTable {
        name: TableName::new("other", "a").unwrap(),
        new_name: TableName::new("other", "b").unwrap(),
    };
    assert_eq!(
        parse_single_statement("ALTER TABLE other.a RENAME TO b"),
        expected
    );
}

#[test]
fn other_queries_are_unsupported_and_name_their_first_table() {
    for sql in [
        "SELECT count(id) FROM orders",
        "SELECT count(*), id FROM orders",
        "SELECT * FROM orders ORDER BY id",
        "SELECT DISTINCT id FROM orders",
        "SELECT id FROM orders o WHERE o.id > 1",
        "SELECT id FROM orders WHERE id > 1 ORDER BY id",
        "INSERT INTO TABLE orders SELECT * FROM other",
        "UPDATE orders SET total = 0",
    ] {
        let table = Some(build_table_name());
        assert_eq!(
            parse_single_statement(sql),
            Statement::Unsupported { table },
            "{sql}"
        );
    }
    assert_eq!(
        parse_single_statement("SELECT 1"),
        Statement::Unsupported { table: None }
    );
}

#[test]
fn typo_is_reported_with_its_token_and_position() {
    for (sql, token) in [
        ("SELECT a, FROM t", "FROM"),
        ("SELEC 1", "SELEC"),
        ("SELECT * FORM t", "FORM"),
        ("SELECT a FROM t WERE p = 1", "WERE"),
        ("SELECT a FROM t LIMT 1", "LIMT"),
        ("SELECT a FROM t LIMIT ten", "ten"),
        ("CREATE TABEL t (a INT)", "TABEL"),
        ("SHOW TABELS", "TABELS"),
        ("TRUNCATE TABLE t WHERE a = 1", "WHERE"),
        ("ALTER TABLE t ALTER COLUMN a INT", "INT"),
    ] {
        let error = parse_statements(&format!("DESC t;\n{sql}"), "shop").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid, "{sql}");
        assert!(error.message().starts_with("line 2"), "{error}");
        assert!(
            error.message().contains(&format!("found \"{token}\"")),
            "{error}"
        );
    }
}

#[test]
fn request_size_is_limited() {
    assert!(parse_statements(&"SELECT 1;".repeat(MAX_STATEMENT_COUNT), "shop").is_ok());
    for sql in [
        "DESC t;".repeat(MAX_STATEMENT_COUNT + 1),
        ";".repeat(MAX_SQL_BYTES + 1),
    ] {
        assert_eq!(
            parse_statements(&sql, "shop").unwrap_err().kind(),
            ErrorKind::Limit
        );
    }
}

#[test]
fn semicolons_separate_statements() {
    let statements =
        parse_statements("; SHOW TABLES IN other;; SELECT 1; DESC orders;", "shop").unwrap();
    let expected = [
        Statement::ShowTables {
            project: "other".into(),
        },
        Statement::Unsupported { table: None },
        Statement::Describe {
            name: build_table_name(),
        },
    ];
    assert_eq!(statements, expected);
}

#[test]
fn invalid_statements_are_rejected() {
    for (sql, expected_kind) in [
        (" ; ", ErrorKind::Invalid),
        ("DROP TABLE orders extra", ErrorKind::Invalid),
        ("ALTER TABLE orders ADD", ErrorKind::Invalid),
        (
            "SHOW TABLES; CREATE TABLE orders (id BIGINT",
            ErrorKind::Invalid,
        ),
        (
            "CREATE TABLE orders (id BIGINT) LIFECYCLE 7",
            ErrorKind::Unsupported,
        ),
    ] {
        assert_eq!(
            parse_statements(sql, "shop").unwrap_err().kind(),
            expected_kind,
            "{sql}"
        );
    }
}
