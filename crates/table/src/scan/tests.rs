//! Tests of whole scans, on a table in a temporary directory.

use std::ops::Range;
use std::sync::Arc;

use futures::TryStreamExt;
use roaring::RoaringTreemap;
use tunnel_codec::{Layout, RowGroup};
use tunnel_predicate::Predicate;
use tunnel_runtime::MemoryPool;
use tunnel_types::{Column, ErrorKind, Result, Type, Value, WriteMode};

use super::{FilterResources, ScanFile, ScanPlan};
use crate::ddl;
use crate::test_fixtures::{TableFixture, build_target, decode_ids};

/// Each row's id is its row number. The last file has no statistics.
async fn build_fixture() -> TableFixture {
    let fixture = TableFixture::new().await;
    let mut files = vec![
        fixture.stage_file("a", "us", &[&[0, 1], &[2, 3, 4]]).await,
        fixture.stage_file("b", "eu", &[]).await,
        fixture.stage_file("c", "eu", &[&[5, 6]]).await,
    ];
    files[2].stats = None;
    fixture.commit_write(WriteMode::Append, None, files).await;
    fixture
}

async fn build_plan(fixture: &TableFixture, region: Option<&str>) -> Arc<ScanPlan> {
    let table = fixture.load_table().await;
    Arc::new(ScanPlan::new(table.log, &table.snapshot, build_target(region)).unwrap())
}

async fn read_range(
    plan: &Arc<ScanPlan>,
    layout: &Arc<Layout>,
    rows: Range<u64>,
) -> Result<Vec<RowGroup>> {
    let offsets = plan.load_row_offsets().await?;
    let mut row_groups = Vec::new();
    for slice in plan.plan_read_batches(&offsets, rows).try_concat().await? {
        row_groups.extend(slice.read(layout.clone()).await?);
    }
    Ok(row_groups)
}

#[tokio::test]
async fn every_range_returns_exactly_its_rows() {
    let fixture = build_fixture().await;
    let plan = build_plan(&fixture, None).await;
    let layout = plan.project(&[]).unwrap();
    for start in 0..=7 {
        for end in start..=7 {
            let row_groups = read_range(&plan, &layout, start..end).await.unwrap();
            assert_eq!(
                decode_ids(&layout, &row_groups),
                Vec::from_iter(start as i64..end as i64)
            );
        }
    }
}

#[tokio::test]
async fn whole_row_group_passes_through_and_an_added_column_is_null() {
    let fixture = build_fixture().await;
    let columns = [Column::new("total", Type::Int)];
    ddl::add_columns(&fixture.catalog, &fixture.name, &columns, "alice")
        .await
        .unwrap();
    let plan = build_plan(&fixture, Some("eu")).await;
    let layout = plan
        .project(&["id".into(), "total".into(), "region".into()])
        .unwrap();
    let row_groups = read_range(&plan, &layout, 0..2).await.unwrap();
    assert_eq!(decode_ids(&layout, &row_groups), [5, 6]);
    assert_eq!(row_groups[0].partition_values, [Some("eu".into())]);
    let batch = tunnel_codec::decode_row_group(&layout, &row_groups[0]).unwrap();
    assert_eq!(batch.column(1).null_count(), 2);
    let file_bytes = std::fs::read(fixture.resolve_path("region=eu/c.parquet").await).unwrap();
    assert!(file_bytes[b"PAR1".len()..].starts_with(&row_groups[0].chunks[0].data));
}

#[tokio::test]
async fn missing_file_fails_only_the_ranges_that_include_it() {
    let fixture = build_fixture().await;
    std::fs::remove_file(fixture.resolve_path("region=us/a.parquet").await).unwrap();
    let plan = build_plan(&fixture, None).await;
    let layout = plan.project(&[]).unwrap();
    assert!(read_range(&plan, &layout, 5..7).await.is_ok());
    assert_eq!(
        read_range(&plan, &layout, 4..7).await.unwrap_err().kind(),
        ErrorKind::Damaged
    );
}

async fn filter_plan(
    plan: ScanPlan,
    predicate: &str,
    limit: Option<u64>,
    bitmap_pool: &MemoryPool,
) -> Result<Arc<ScanPlan>> {
    let predicate = Predicate::parse(predicate)?.bind(&plan.schema().columns)?;
    let resources = FilterResources {
        read_pool: &MemoryPool::new(1),
        bitmap_pool,
        value_pool: bitmap_pool,
    };
    Ok(plan.filter_rows(&predicate, limit, resources).await?.into())
}

async fn build_filtered_plan(
    fixture: &TableFixture,
    predicate: &str,
    limit: Option<u64>,
    bitmap_pool: &MemoryPool,
) -> Result<Arc<ScanPlan>> {
    let plan = Arc::into_inner(build_plan(fixture, None).await).unwrap();
    filter_plan(plan, predicate, limit, bitmap_pool).await
}

/// Asserts that each range of `plan` has the corresponding range of `expected_ids`.
async fn assert_ranges_match(plan: &Arc<ScanPlan>, expected_ids: &[i64]) {
    let row_count = plan.load_row_offsets().await.unwrap().row_count();
    assert_eq!(row_count, expected_ids.len() as u64);
    let layout = plan.project(&[]).unwrap();
    for start in 0..=row_count {
        for end in start..=row_count {
            let row_groups = read_range(plan, &layout, start..end).await.unwrap();
            assert_eq!(
                decode_ids(&layout, &row_groups),
                expected_ids[start as usize..end as usize]
            );
        }
    }
}

#[tokio::test]
async fn filtered_rows_are_numbered_whether_or_not_their_bitmaps_are_retained() {
    let fixture = build_fixture().await;
    let full_pool = MemoryPool::new(1);
    let _reservation = full_pool.try_reserve(usize::MAX);
    for bitmap_pool in [&MemoryPool::new(1), &full_pool] {
        for (predicate, limit, expected_ids) in [
            ("id <> 3", None, &[0, 1, 2, 4, 5, 6][..]),
            ("id IN (1, 2, 4, 6)", Some(2), &[1, 2]),
            ("region = 'us' AND id > 0", None, &[1, 2, 3, 4]),
            ("region = 'us'", Some(3), &[0, 1, 2]),
            ("region = 'eu' OR id = 3", None, &[3, 5, 6]),
            ("id IS NULL", None, &[]),
            ("id >= 0", Some(0), &[]),
        ] {
            let plan = build_filtered_plan(&fixture, predicate, limit, bitmap_pool).await;
            assert_ranges_match(&plan.unwrap(), expected_ids).await;
        }
    }
}

#[tokio::test]
async fn retained_values_give_the_same_rows_as_their_chunks() {
    let fixture = TableFixture::new().await;
    let ids = Vec::from_iter(0..40);
    let files = vec![fixture.stage_file("a", "us", &[&ids]).await];
    fixture.commit_write(WriteMode::Append, None, files).await;
    let pool = MemoryPool::new(1);
    let plan = build_filtered_plan(&fixture, "id IN (3, 4, 17, 39)", None, &pool).await;
    let plan = plan.unwrap();
    assert_ranges_match(&plan, &[3, 4, 17, 39]).await;

    let layout = plan.project(&["region".into(), "id".into()]).unwrap();
    let slice = plan.plan_file(0).await.unwrap().remove(0);
    let slice = slice.fetch_chunks(layout).await.unwrap();
    let batch = slice.into_batches().unwrap().next().unwrap().unwrap();
    assert_eq!(batch.num_rows(), 4);
    assert_eq!(
        Value::from_array(batch.column(1), 2, &Type::BigInt),
        Value::Int(17)
    );

    let reserved_bytes = pool.reserved_bytes();
    plan.release_values();
    assert!(pool.reserved_bytes() < reserved_bytes);
    assert_ranges_match(&plan, &[3, 4, 17, 39]).await;
}

#[tokio::test]
async fn file_is_not_opened_if_the_log_or_the_limit_excludes_it() {
    let fixture = build_fixture().await;
    let pool = MemoryPool::new(1);
    std::fs::remove_file(fixture.resolve_path("region=eu/c.parquet").await).unwrap();
    for (predicate, limit) in [("region = 'us' AND id = 1", None), ("id > 0", Some(1))] {
        let plan = build_filtered_plan(&fixture, predicate, limit, &pool).await;
        assert_ranges_match(&plan.unwrap(), &[1]).await;
    }
    let result = build_filtered_plan(&fixture, "id > 0", None, &pool).await;
    assert_eq!(result.err().unwrap().kind(), ErrorKind::Damaged);

    std::fs::remove_file(fixture.resolve_path("region=us/a.parquet").await).unwrap();
    let plan = build_filtered_plan(&fixture, "region = 'us' AND id > 4", None, &pool).await;
    assert_ranges_match(&plan.unwrap(), &[]).await;
}

#[tokio::test]
async fn explicit_rows_and_constant_columns_combine_with_a_predicate() {
    let fixture = build_fixture().await;
    let table = fixture.load_table().await;
    let build_file = |rows: &[u64], tag: &str| ScanFile {
        rows: Some(Arc::new(RoaringTreemap::from_iter(rows))),
        constants: vec![Some(tag.into())],
        ..table.snapshot.files()["region=us/a.parquet"].clone().into()
    };
    let files = vec![build_file(&[1, 2, 4], "x"), build_file(&[0, 3, 4], "y")];
    let plan = ScanPlan::from_snapshot_files(
        table.log.clone(),
        &table.snapshot,
        build_target(None),
        files,
    )
    .with_constant_columns(vec![Column::new("tag", Type::STRING)])
    .unwrap();
    let plan = filter_plan(plan, "tag = 'x' OR id = 3", None, &MemoryPool::new(1)).await;
    let plan = plan.unwrap();
    assert_ranges_match(&plan, &[1, 2, 4, 3]).await;

    let layout = plan.project(&["tag".into()]).unwrap();
    let row_groups = read_range(&plan, &layout, 3..4).await.unwrap();
    let batch = tunnel_codec::decode_row_group(&layout, &row_groups[0]).unwrap();
    assert_eq!(
        Value::from_array(batch.column(0), 0, &Type::STRING),
        "y".into()
    );
}

#[tokio::test]
async fn widened_column_is_cast() {
    let fixture = build_fixture().await;
    let plan = build_plan(&fixture, Some("eu")).await;
    let data_type = Type::decimal(22, 1).unwrap();
    let layout = Layout::new(vec![Column::new("id", data_type.clone())], &[]).unwrap();
    let row_groups = read_range(&plan, &layout, 1..2).await.unwrap();
    let batch = tunnel_codec::decode_row_group(&layout, &row_groups[0]).unwrap();
    assert_eq!(
        Value::from_array(batch.column(0), 0, &data_type),
        Value::Decimal(60, 1)
    );
}
