//! Whole uploads and downloads.

use std::sync::Arc;

use tunnel_client::arrow_array::{
    ArrayRef, LargeStringArray, RecordBatch, RecordBatchIterator, RecordBatchReader, UInt16Array,
};
use tunnel_client::{CreateTableOptions, DownloadOptions, ErrorKind, UploadOptions};

use crate::fixture::{parse_target, read_table, start_server};

fn create_batch(values: &[u16]) -> RecordBatch {
    let names =
        LargeStringArray::from_iter_values(values.iter().map(|value| format!("no. {value}")));
    RecordBatch::try_from_iter([
        ("Full Name", Arc::new(names) as ArrayRef),
        ("N", Arc::new(UInt16Array::from(values.to_vec()))),
    ])
    .unwrap()
}

fn create_reader(batches: Vec<RecordBatch>) -> impl RecordBatchReader + Send {
    let schema = batches[0].schema();
    RecordBatchIterator::new(batches.into_iter().map(Ok), schema)
}

#[tokio::test]
async fn batches_are_matched_by_name_and_an_out_of_range_value_commits_nothing() {
    let (client, _directory) = start_server("CREATE TABLE t (n TINYINT, full_name STRING)").await;
    let target = parse_target("t");
    let options = UploadOptions::default();

    let batches = create_reader(vec![create_batch(&[1]), create_batch(&[2, 300])]);
    let error = client
        .upload_batches(batches, &target, &options)
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BadData);
    assert!(
        error.message().contains("row 3, column n: \"300\""),
        "{error}"
    );
    assert!(client.list_open_uploads().await.unwrap().is_empty());

    let batches = create_reader(vec![create_batch(&[1]), create_batch(&[2])]);
    client
        .upload_batches(batches, &target, &options)
        .await
        .unwrap();
    assert_eq!(read_table(&client, "t").await, ["1|no. 1", "2|no. 2"]);
}

#[tokio::test]
async fn reordered_fields_in_a_later_batch_swap_no_values() {
    let (client, _directory) = start_server("CREATE TABLE t (n STRING, full_name STRING)").await;
    let reordered_batch = create_batch(&[2]).project(&[1, 0]).unwrap();
    let batches = create_reader(vec![create_batch(&[1]), reordered_batch]);
    client
        .upload_batches(batches, &parse_target("t"), &UploadOptions::default())
        .await
        .unwrap();
    assert_eq!(read_table(&client, "t").await, ["1|no. 1", "2|no. 2"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn transfers_can_be_spawned_and_create_their_table() {
    let (client, directory) = start_server("SHOW TABLES").await;
    let path = directory.path().join("out.csv");
    let task_client = client.clone();
    let task = tokio::spawn(async move {
        let options = UploadOptions {
            create: Some(CreateTableOptions::default()),
            ..UploadOptions::default()
        };
        let batches = create_reader(vec![create_batch(&[5, 6])]);
        task_client
            .upload_batches(batches, &parse_target("a"), &options)
            .await?;
        task_client
            .download(&parse_target("a"), &path, &DownloadOptions::default())
            .await?;
        task_client
            .upload(&[&path], &parse_target("b"), &options)
            .await
    });
    let result = task.await.unwrap().unwrap();
    assert_eq!(result.created_schema.unwrap().columns[0].name, "Full_Name");
    assert_eq!(read_table(&client, "b").await, ["no. 5|5", "no. 6|6"]);
}

#[tokio::test]
async fn every_transfer_validates_its_options() {
    let (client, directory) = start_server("CREATE TABLE t (n INT, full_name STRING)").await;
    let target = parse_target("t");
    let path = directory.path().join("rows.csv");
    let mut upload_options = UploadOptions::default();
    upload_options.session.label = Some(String::new());
    let download_options = DownloadOptions {
        max_file_bytes: Some(0),
        ..DownloadOptions::default()
    };
    let batches = create_reader(vec![create_batch(&[1])]);
    for error in [
        client
            .upload(&[&path], &target, &upload_options)
            .await
            .unwrap_err(),
        client
            .upload_batches(batches, &target, &upload_options)
            .await
            .unwrap_err(),
        client
            .download(&target, &path, &download_options)
            .await
            .unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
    }
}
