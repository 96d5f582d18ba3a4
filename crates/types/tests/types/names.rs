//! The syntax of targets, partition directories and types.

use fastrand::Rng;
use tunnel_types::testing::generate_type;
use tunnel_types::{ErrorKind, PartitionSelector, Target, Type, partition};

#[test]
fn partition_values_round_trip_through_targets_and_directory_names() {
    let alphabet: Vec<_> = ",/'\"()[]= \\N%.a北".chars().collect();
    let mut rng = Rng::with_seed(0);
    for _ in 0..2000 {
        let value: String = (0..rng.u8(1..6))
            .map(|_| rng.choice(&alphabet).unwrap())
            .collect();
        let table: Target = "t".parse().unwrap();
        let target = table.with_partition("k", &value).with_partition("next", 1);
        assert_eq!(target.to_string().parse::<Target>().unwrap(), target);

        let path = partition::format_directory_path(&["k".into()], &[Some(value.clone())]).unwrap();
        let directory_name = path.strip_suffix('/').unwrap();
        assert!(!directory_name.contains('/'));
        assert_eq!(
            partition::parse_directory_name(directory_name),
            Some(("k".into(), Some(value)))
        );
    }
}

#[test]
fn target_selects_null_a_list_or_a_range() {
    let target: Target = r#"Shop.Sales/a="x,y"/b=\N,c=(1, 2),d=[3,4]"#.parse().unwrap();
    assert_eq!(target.table.to_string(), "shop.sales");
    let selectors: Vec<_> = target
        .partition
        .into_iter()
        .map(|term| term.selector)
        .collect();
    assert_eq!(
        selectors,
        [
            PartitionSelector::Equals(Some("x,y".into())),
            PartitionSelector::Equals(None),
            PartitionSelector::AnyOf(vec![Some("1".into()), Some("2".into())]),
            PartitionSelector::Between("3".into(), "4".into())
        ]
    );
}

#[test]
fn stored_forms_of_a_target_are_stable() {
    let target: Target = r#"p.t/a="x,y"/b=(1, \N),c=[3,4]"#.parse().unwrap();
    assert_eq!(target.to_string(), r"p.t/a='x,y',b=(1,\N),c=[3,4]");
    assert_eq!(
        serde_json::to_string(&target).unwrap(),
        concat!(
            r#"{"table":{"project":"p","table":"t"},"partition":["#,
            r#"{"column":"a","selector":{"is":"x,y"}},"#,
            r#"{"column":"b","selector":{"any_of":["1",null]}},"#,
            r#"{"column":"c","selector":{"between":["3","4"]}}]}"#
        )
    );
}

#[test]
fn path_traversal_and_malformed_targets_are_rejected() {
    for text in [
        "",
        "..",
        "../t",
        "a.b.c",
        "_tunnel.t",
        "t\0",
        "a b",
        "t/k",
        "t/k='open",
        "t/k=(1",
        "t/k=[1]",
        ".t",
    ] {
        let error = text.parse::<Target>().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid, "{text:?}");
    }
}

#[test]
fn types_round_trip_through_sql() {
    for seed in 0..500 {
        let data_type = generate_type(&mut Rng::with_seed(seed), 4);
        let sql = data_type.to_string().to_lowercase();
        assert_eq!(sql.parse::<Type>().unwrap(), data_type);
    }
}

#[test]
fn deeply_nested_type_is_rejected() {
    let error = "ARRAY<".repeat(100_000).parse::<Type>().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Limit);
}
