//! Uploads and downloads that race with schema changes, restores and vacuums of one table.
//!
//! Column names come from a small set, so that a name often returns as another column.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use futures::TryStreamExt;
use futures::future::try_join_all;
use tunnel_client::{Blocks, Client, CommitOptions, SessionOptions};
use tunnel_types::{Column, ErrorKind, Result, Schema, SchemaMode, Target, Type, Value};

use super::download::has_lease;
use super::maintenance::{restore_earlier_version, vacuum_and_check_all_tables};
use super::state::Workload;
use crate::cluster::Cluster;
use crate::history::{ColumnDownload, ColumnHistory, ColumnUpload};

const CLIENT_COUNT: usize = 4;
const OPERATIONS_PER_CLIENT: usize = 6;
const COLUMN_NAMES: [&str; 3] = ["a", "b", "c"];
const TABLE_PROPERTIES: [&str; 4] = [
    "",
    "",
    "TBLPROPERTIES ('delta.columnMapping.mode' = 'name')",
    "TBLPROPERTIES ('delta.enableTypeWidening' = 'true')",
];

struct SchemaWorkload<'a> {
    workload: Workload<'a>,
    table: Target,
    history: RefCell<ColumnHistory>,
}

/// Runs concurrent clients on `cluster`, which must be empty, and returns what they observed.
pub(crate) async fn run_schema_workload(cluster: &Cluster) -> Result<ColumnHistory> {
    let workload = SchemaWorkload {
        workload: Workload::new(cluster),
        table: "s".parse()?,
        history: RefCell::default(),
    };
    let rng = workload.workload.rng();
    cluster.disable_faults();
    let properties = rng.choose(&TABLE_PROPERTIES);
    let statement = format!("CREATE TABLE s (n BIGINT, a INT) COMMENT 's' {properties}");
    let create_table = async |client: Client| client.execute(&statement).await;
    cluster.call_once(create_table).await?;

    cluster.enable_faults();
    try_join_all((0..CLIENT_COUNT).map(|_| workload.run_client())).await?;
    cluster.disable_faults();
    // Every stalled or delayed store call completes within this time.
    rng.sleep_millis(100_000..100_001).await;
    vacuum_and_check_all_tables(&workload.workload).await?;
    workload.download_table().await?;
    Ok(workload.history.into_inner())
}

impl SchemaWorkload<'_> {
    async fn run_client(&self) -> Result<()> {
        let rng = self.workload.rng();
        for _ in 0..OPERATIONS_PER_CLIENT {
            let max_delay_millis = rng.choose(&[10, 100, 2_000]);
            rng.sleep_millis(0..max_delay_millis).await;
            match rng.generate_below(20) {
                0..9 => self.upload_row().await?,
                9..14 => self.alter_table().await?,
                14..17 => self.download_table().await?,
                17..19 => self.vacuum_table().await?,
                _ => self.restore_table().await?,
            }
        }
        Ok(())
    }

    fn now_millis(&self) -> i64 {
        self.workload.cluster.context.clock.now_millis()
    }

    /// Uploads one row, which has a distinct value in each column of its session.
    async fn upload_row(&self) -> Result<()> {
        let workload = &self.workload;
        let rng = workload.rng();
        let evolves_schema = rng.sample_one_in(2);
        let input_column = Column::new(
            rng.choose(&COLUMN_NAMES),
            if rng.sample_one_in(2) {
                Type::Int
            } else {
                Type::BigInt
            },
        );
        let options = SessionOptions {
            schema_mode: SchemaMode::from_flags(evolves_schema, false)?,
            input_schema: evolves_schema.then(|| Schema {
                columns: vec![input_column],
                ..Schema::default()
            }),
            ..SessionOptions::default()
        };
        let requested_at_millis = self.now_millis();
        let request = async |client: Client| client.create_upload(&self.table, &options).await;
        let result = workload.cluster.call_with_retry(request).await;
        let Some(session) =
            workload.check_result("open an upload among schema changes", result, &[])?
        else {
            return Ok(());
        };
        let session_id = session.id();
        let names = session.columns().iter().map(|column| column.name.clone());
        let row: BTreeMap<_, _> = names
            .map(|name| (name, workload.allocate_number()))
            .collect();
        let upload = ColumnUpload {
            row: row.clone(),
            evolves_schema,
            requested_at_millis,
            opened_at_millis: self.now_millis(),
            committed_version: None,
            is_rejected: false,
        };
        self.history.borrow_mut().uploads.insert(session_id, upload);

        let write_block = async |client: Client| {
            let session = client.attach_upload(session_id).await?;
            let values = session
                .columns()
                .iter()
                .map(|column| Value::Int(row[&column.name]));
            let mut writer = session.block(0);
            writer.write_record(values).await?;
            writer.finish().await
        };
        let result = workload.cluster.call_with_retry(write_block).await;
        let Some(receipt) =
            workload.check_result("send a block among schema changes", result, &[])?
        else {
            return Ok(());
        };
        let max_delay_millis = rng.choose(&[10, 3_000]);
        rng.sleep_millis(0..max_delay_millis).await;
        workload.cluster.context.wait_for_contention_point().await;
        let commit = async |client: Client| {
            let session = client.attach_upload(session_id).await?;
            let blocks = Blocks::Receipts(vec![receipt.clone()]);
            session.commit(blocks, &CommitOptions::default()).await
        };
        let result = workload.cluster.call_with_retry(commit).await;
        let is_rejected = result
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::Conflict);
        if let Some(upload) = self.history.borrow_mut().uploads.get_mut(&session_id) {
            upload.committed_version = result.as_ref().ok().map(|committed| committed.version);
            upload.is_rejected = is_rejected;
        }
        if is_rejected {
            workload.count_event("commit that a schema change rejects");
        }
        let event_name = if evolves_schema {
            "commit with `evolve_schema`"
        } else {
            "commit among schema changes"
        };
        workload.check_result(event_name, result, &[ErrorKind::Conflict])?;
        Ok(())
    }

    async fn alter_table(&self) -> Result<()> {
        let workload = &self.workload;
        let rng = workload.rng();
        let name = rng.choose(&COLUMN_NAMES);
        let (event_name, clause) = match rng.generate_below(9) {
            0 => (
                "add a column among schema changes",
                format!("ADD COLUMNS ({name} INT)"),
            ),
            1 => ("drop a column", format!("DROP COLUMN {name}")),
            2..4 => {
                let new_name = rng.choose(&COLUMN_NAMES);
                (
                    "rename a column",
                    format!("RENAME COLUMN {name} TO {new_name}"),
                )
            }
            // The schema still fits an open session's rows, which must be rejected nevertheless.
            4..7 => (
                "replace a column",
                format!("DROP COLUMN {name}; ALTER TABLE s ADD COLUMNS ({name} BIGINT)"),
            ),
            _ => {
                let data_type = rng.choose(&["INT", "BIGINT"]);
                (
                    "change a column's type",
                    format!("ALTER COLUMN {name} TYPE {data_type}"),
                )
            }
        };
        workload.cluster.context.wait_for_contention_point().await;
        let statement = format!("ALTER TABLE s {clause}");
        let request = async |client: Client| client.execute(&statement).await;
        let result = workload.cluster.call_once(request).await;
        workload.check_result(event_name, result, &[ErrorKind::Invalid])?;
        Ok(())
    }

    async fn download_table(&self) -> Result<()> {
        let workload = &self.workload;
        let request = async |client: Client| client.create_download(&self.table, None).await;
        let result = workload.cluster.call_with_retry(request).await;
        let event_name = "download among schema changes";
        let Some(session) = workload.check_result(event_name, result, &[ErrorKind::NotFound])?
        else {
            return Ok(());
        };
        workload.rng().sleep_millis(0..3_000).await;
        let columns = &session.schema().columns;
        let read_rows = async |client: Client| {
            let session = client.attach_download(session.id()).await?;
            let mut batches = session.read(0.., &[])?;
            let mut rows = Vec::new();
            while let Some(batch) = batches.try_next().await? {
                for row_index in 0..batch.num_rows() {
                    let cells =
                        columns
                            .iter()
                            .zip(batch.columns())
                            .filter_map(|(column, array)| {
                                match Value::from_array(array, row_index, &column.data_type) {
                                    Value::Int(number) => Some((column.name.clone(), number)),
                                    _ => None,
                                }
                            });
                    rows.push(cells.collect());
                }
            }
            Ok(rows)
        };
        let result = workload.cluster.call_with_retry(read_rows).await;
        let allowed_kind = (!has_lease(&session)).then_some(ErrorKind::NotFound);
        let event_name = "read rows among schema changes";
        if let Some(rows) = workload.check_result(event_name, result, allowed_kind.as_slice())? {
            self.history.borrow_mut().downloads.push(ColumnDownload {
                version: session.version(),
                column_names: columns.iter().map(|column| column.name.clone()).collect(),
                rows,
            });
        }
        Ok(())
    }

    async fn vacuum_table(&self) -> Result<()> {
        self.workload
            .cluster
            .context
            .wait_for_contention_point()
            .await;
        let request = async |client: Client| {
            client
                .vacuum_tables(Some(&self.table), Duration::ZERO, true)
                .await
        };
        let result = self.workload.cluster.call_once(request).await;
        self.workload
            .check_result("vacuum among schema changes", result, &[])?;
        Ok(())
    }

    async fn restore_table(&self) -> Result<()> {
        let distance = self.workload.rng().generate_below(4);
        let request =
            async |client: Client| restore_earlier_version(&client, &self.table, distance).await;
        let result = self.workload.cluster.call_once(request).await;
        let event_name = "restore among schema changes";
        self.workload
            .check_result(event_name, result, &[ErrorKind::NotFound])?;
        Ok(())
    }
}
