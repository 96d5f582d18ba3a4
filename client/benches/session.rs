//! Sessions against a server in this process, beside the `parquet` crate's own writer and reader.
#![allow(clippy::unwrap_used)]

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, Int64Type};
use arrow_array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray};
use criterion::{Criterion, SamplingMode, Throughput};
use futures::TryStreamExt;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use tokio::runtime::Runtime;
use tunnel_client::{BlockWriter, Blocks, Client, CommitOptions, Result, SessionOptions};
use tunnel_server::{Config, Server};

const BATCH_ROWS: usize = 65_536;
const CREATE_TABLE: &str = "CREATE TABLE t (id BIGINT, ratio DOUBLE, kind STRING, note STRING)";

fn generate_batches(row_count: usize) -> Vec<RecordBatch> {
    let mut rng = fastrand::Rng::with_seed(0);
    let generate_batch = |start: usize| {
        let ids = start as i64..row_count.min(start + BATCH_ROWS) as i64;
        let ratios = ids.clone().map(|_| f64::from(rng.u32(..100_000)) / 1e4);
        let ratios = Float64Array::from_iter_values(ratios);
        let kinds = ids.clone().map(|_| ["new", "used"][rng.usize(..2)]);
        let kinds = StringArray::from_iter_values(kinds);
        let notes = ids.clone().map(|_| format!("order {:016x}", rng.u64(..)));
        let notes = StringArray::from_iter_values(notes);
        let columns: [(_, ArrayRef); _] = [
            ("id", Arc::new(Int64Array::from_iter_values(ids))),
            ("ratio", Arc::new(ratios)),
            ("kind", Arc::new(kinds)),
            ("note", Arc::new(notes)),
        ];
        RecordBatch::try_from_iter(columns).unwrap()
    };
    let starts = (0..row_count).step_by(BATCH_ROWS);
    starts.map(generate_batch).collect()
}

async fn write_batch(writer: &mut BlockWriter, batch: &RecordBatch) -> Result<()> {
    writer.write(batch.clone()).await
}

async fn write_records(writer: &mut BlockWriter, batch: &RecordBatch) -> Result<()> {
    let ids = batch["id"].as_primitive::<Int64Type>();
    let ratios = batch["ratio"].as_primitive::<Float64Type>();
    let kinds = batch["kind"].as_string::<i32>();
    let notes = batch["note"].as_string::<i32>();
    for row in 0..batch.num_rows() {
        let record = [
            ids.value(row).into(),
            ratios.value(row).into(),
            kinds.value(row).into(),
            notes.value(row).into(),
        ];
        writer.write_record(record).await?;
    }
    Ok(())
}

/// Commits `batches` as one block.
async fn upload_batches(
    client: &Client,
    batches: &[RecordBatch],
    write: impl AsyncFn(&mut BlockWriter, &RecordBatch) -> Result<()>,
) -> Result<()> {
    let options = SessionOptions::default();
    let session = client.create_upload(&"t".parse()?, &options).await?;
    let mut writer = session.block(0);
    for batch in batches {
        write(&mut writer, batch).await?;
    }
    let blocks = Blocks::Receipts(vec![writer.finish().await?]);
    session.commit(blocks, &CommitOptions::default()).await?;
    Ok(())
}

async fn count_downloaded_rows(client: &Client) -> Result<usize> {
    let session = client.create_download(&"t".parse()?, None).await?;
    let batches = session.read(.., &[])?;
    let row_count = batches
        .try_fold(0, async |count, batch| Ok(count + batch.num_rows()))
        .await?;
    session.close().await?;
    Ok(row_count)
}

fn write_parquet(path: &Path, batches: &[RecordBatch]) {
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY);
    let file = File::create(path).unwrap();
    let mut writer =
        ArrowWriter::try_new(file, batches[0].schema(), Some(properties.build())).unwrap();
    for batch in batches {
        writer.write(batch).unwrap();
    }
    writer.close().unwrap();
}

fn count_parquet_rows(path: &Path) -> usize {
    let builder = ParquetRecordBatchReaderBuilder::try_new(File::open(path).unwrap()).unwrap();
    let batches = builder.with_batch_size(BATCH_ROWS).build().unwrap();
    batches.map(|batch| batch.unwrap().num_rows()).sum()
}

async fn create_client(store_directory: &Path) -> Result<Client> {
    let server = Server::open(Config::new(store_directory.to_string_lossy())).await?;
    let client = Client::in_process(server.in_process());
    client.execute(CREATE_TABLE).await?;
    Ok(client)
}

fn benchmark_sessions(criterion: &mut Criterion, row_count: usize) {
    let runtime = Runtime::new().unwrap();
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("rows.parquet");
    let batches = generate_batches(row_count);
    let client = runtime.block_on(create_client(&directory.path().join("store")));
    let client = client.unwrap();
    let upload = || runtime.block_on(upload_batches(&client, &batches, write_batch));
    upload().unwrap();
    write_parquet(&path, &batches);

    let mut group = criterion.benchmark_group(format!("{row_count}_rows"));
    group.throughput(Throughput::Elements(row_count as u64));
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    group.bench_function("read", |bencher| {
        let download = || runtime.block_on(count_downloaded_rows(&client)).unwrap();
        bencher.iter(|| assert_eq!(download(), row_count));
    });
    group.bench_function("parquet_read", |bencher| {
        bencher.iter(|| assert_eq!(count_parquet_rows(&path), row_count));
    });
    group.bench_function("write", |bencher| bencher.iter(|| upload().unwrap()));
    group.bench_function("write_record", |bencher| {
        let upload = || upload_batches(&client, &batches, write_records);
        bencher.iter(|| runtime.block_on(upload()).unwrap());
    });
    group.bench_function("parquet_write", |bencher| {
        bencher.iter(|| write_parquet(&path, &batches));
    });
    group.finish();
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for row_count in [100, 4_000_000] {
        benchmark_sessions(&mut criterion, row_count);
    }
    criterion.final_summary();
}
