//! Fuzzes the text that other engines write to a Delta log.
//!
//! An input is five lines: an interval, a partition column's type, and a file's partition value,
//! path and statistics. The rest is the content of a second entry.

use std::fs;
use std::sync::Arc;

use serde_json::{Value, json};
use tunnel_predicate::Predicate;
use tunnel_runtime::MemoryPool;
use tunnel_store::DiskStore;
use tunnel_table::{FilterResources, format_entry_key, parse_interval_millis, plan_external_scan};
use tunnel_types::Result;

use crate::harness::ignore_input_error;

const COLUMN_TYPES: [(&str, &str); 7] = [
    ("b", "boolean"),
    ("l", "long"),
    ("x", "double"),
    ("m", "decimal(38,4)"),
    ("s", "string"),
    ("d", "date"),
    ("t", "timestamp"),
];
/// Reads the partition value, and the bounds of every column.
const PREDICATE: &str = "p IS NOT NULL AND b AND l > 0 AND x < 1 AND m = 1.5 AND s > 'a' \
    AND d < '2025-01-01' AND t > '2025-01-01'";

/// Checks that an interval is never negative, and that a log is either planned or rejected.
pub fn check_input(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let mut parts = text.splitn(6, '\n');
    let [
        interval,
        partition_type,
        partition_value,
        path,
        statistics,
        second_entry,
    ] = std::array::from_fn(|_| parts.next().unwrap_or_default());
    assert!(parse_interval_millis(interval).is_none_or(|millis| millis >= 0));

    let protocol = json!({"protocol": {"minReaderVersion": 1, "minWriterVersion": 2}});
    let metadata = build_metadata(partition_type);
    let add = json!({"add": {
        "path": path,
        "partitionValues": {"p": partition_value},
        "size": 1,
        "modificationTime": 0,
        "dataChange": true,
        "stats": statistics,
    }});
    let first_entry = format!("{protocol}\n{metadata}\n{add}\n");
    let directory = tempfile::tempdir().unwrap();
    fs::create_dir(directory.path().join("_delta_log")).unwrap();
    for (version, entry) in (0..).zip([&first_entry, second_entry]) {
        if !entry.is_empty() {
            fs::write(directory.path().join(format_entry_key(version)), entry).unwrap();
        }
    }
    let store = DiskStore::new(directory.path()).unwrap();
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().build().unwrap();
    ignore_input_error(runtime.block_on(plan_filtered_scan(store)));
}

fn build_metadata(partition_type: &str) -> Value {
    let columns = COLUMN_TYPES.into_iter().chain([("p", partition_type)]);
    let fields = columns.map(
        |(name, type_name)| json!({"name": name, "type": type_name, "nullable": true, "metadata": {}}),
    );
    let schema = json!({"type": "struct", "fields": fields.collect::<Value>()});
    json!({"metaData": {
        "id": "id",
        "format": {"provider": "parquet"},
        "schemaString": schema.to_string(),
        "partitionColumns": ["p"],
    }})
}

/// The table has no data file, so this succeeds only if the log's values exclude every file.
async fn plan_filtered_scan(store: DiskStore) -> Result<()> {
    let plan = plan_external_scan(Arc::new(store)).await?.plan;
    let predicate = Predicate::parse(PREDICATE)?.bind(&plan.schema().columns)?;
    let memory_pool = MemoryPool::new(1 << 20);
    let resources = FilterResources {
        read_pool: &memory_pool,
        bitmap_pool: &memory_pool,
        value_pool: &memory_pool,
    };
    plan.filter_rows(&predicate, None, resources).await?;
    Ok(())
}

/// Returns the seed corpus.
pub fn generate_seeds() -> Vec<Vec<u8>> {
    let bounds = json!({
        "b": true, "l": 1, "x": 0.5, "m": 1.5, "s": "b",
        "d": "2024-02-29", "t": "2025-01-31T17:45:00.123-08:00",
    });
    let statistics =
        json!({"numRecords": 3, "minValues": bounds, "maxValues": bounds, "nullCount": {"l": 0}});
    let second_entry = json!({"remove": {"path": "/t/a%20b.parquet", "dataChange": true}});
    [
        "interval 1 week\nbinary\nab\np=ab/a.parquet",
        "2 days '1.5' hours\ndouble\n1.0E10\nfile:///t/a%20b.parquet",
        "interval 1 nanosecond\ndecimal(9,2)\n-0.05\ns3a://bucket/t/a.parquet",
        "0 seconds\ntimestamp\n2025-01-31 17:45:00\n./a.parquet",
    ]
    .map(|lines| format!("{lines}\n{statistics}\n{second_entry}").into_bytes())
    .into()
}
