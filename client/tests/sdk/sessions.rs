//! Upload and download sessions.

use std::ops::Range;

use tunnel_client::{
    BatchEncoding, Block, BlockOptions, Blocks, CommitOptions, ErrorKind, Result, SessionOptions,
    UploadSession, UploadState, Value,
};

use crate::fixture::{parse_target, read_range, read_table, start_server};

const ENCODINGS: [BatchEncoding; 3] = [
    BatchEncoding::Plain,
    BatchEncoding::Zstd,
    BatchEncoding::Parquet,
];

async fn write_block(
    session: &UploadSession,
    block_id: u32,
    options: &BlockOptions,
    values: Range<i64>,
) -> Result<Block> {
    let mut writer = session.block_with_options(block_id, options);
    for value in values {
        writer.write_record([value.into()]).await?;
    }
    writer.finish().await
}

#[tokio::test]
async fn records_are_written_to_a_declared_partition() {
    let (client, _directory) = start_server(
        "CREATE TABLE IF NOT EXISTS tunnel_sample_test(id STRING, name STRING) PARTITIONED BY (pt STRING, dt STRING);
         ALTER TABLE tunnel_sample_test ADD IF NOT EXISTS PARTITION (pt='20220228',dt='shanghai');",
    )
    .await;
    let target = parse_target("tunnel_sample_test/pt=20220228,dt=shanghai");
    let session = client
        .create_upload(&target, &Default::default())
        .await
        .unwrap();
    let mut writer = session.block(0);
    writer
        .write_record(["1".into(), "Ada".into()])
        .await
        .unwrap();
    let error = writer
        .write_record(["2".into(), true.into()])
        .await
        .unwrap_err();
    assert_eq!(error.message(), "column name: the value is not STRING");
    writer
        .write_record(["3".into(), Value::Null])
        .await
        .unwrap();
    let blocks = Blocks::Receipts(vec![writer.finish().await.unwrap()]);
    assert!(read_table(&client, "tunnel_sample_test").await.is_empty());

    let committed = session
        .commit(blocks, &CommitOptions::default())
        .await
        .unwrap();
    assert_eq!(committed.rows, 2);
    assert_eq!(
        read_table(&client, "tunnel_sample_test").await,
        ["1|Ada|20220228|shanghai", "3||20220228|shanghai"]
    );
}

#[tokio::test]
async fn same_rows_in_any_encoding_are_a_retry_and_other_rows_need_replace() {
    let (client, _directory) = start_server("CREATE TABLE t (n BIGINT)").await;
    let session = client
        .create_upload(&parse_target("t"), &Default::default())
        .await
        .unwrap();
    let mut receipts = Vec::new();
    for encoding in ENCODINGS {
        let options = BlockOptions {
            encoding,
            ..Default::default()
        };
        receipts.push(write_block(&session, 0, &options, 1..4).await.unwrap());
    }
    let result = write_block(&session, 0, &Default::default(), 2..5).await;
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Conflict);
    let replace_options = BlockOptions {
        replace: true,
        ..Default::default()
    };
    write_block(&session, 0, &replace_options, 7..9)
        .await
        .unwrap();

    let altered_receipt = Block {
        rows: 9,
        ..receipts[0].clone()
    };
    let commit_options = CommitOptions::default();
    let result = session
        .commit(Blocks::Receipts(vec![altered_receipt]), &commit_options)
        .await;
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Incomplete);
    session
        .commit(Blocks::Ids(vec![0.into()]), &commit_options)
        .await
        .unwrap();
    assert_eq!(read_table(&client, "t").await, ["7", "8"]);
    assert_eq!(session.abort().await.unwrap_err().kind(), ErrorKind::Closed);
    let status = client.get_upload_status(session.id()).await.unwrap();
    assert_eq!(status.state(), UploadState::Committed);
}

#[tokio::test]
async fn any_range_and_columns_are_read_in_every_encoding() {
    let (client, _directory) =
        start_server("CREATE TABLE t (n BIGINT) PARTITIONED BY (p INT)").await;
    let upload = client
        .create_upload(&parse_target("t/p=7"), &Default::default())
        .await
        .unwrap();
    let mut receipts = Vec::new();
    for (block_id, values) in [
        (3, 150_000..150_001),
        (2, 10..150_000),
        (1, 10..10),
        (0, 0..10),
    ] {
        receipts.push(
            write_block(&upload, block_id, &Default::default(), values)
                .await
                .unwrap(),
        );
    }
    upload
        .commit(Blocks::Receipts(receipts), &Default::default())
        .await
        .unwrap();

    let id = client
        .create_download(&parse_target("t"), None)
        .await
        .unwrap()
        .id();
    for encoding in ENCODINGS {
        let download = client
            .attach_download(id)
            .await
            .unwrap()
            .with_encoding(encoding);
        for range in [0..0, 0..11, 9..12, 122_000..124_000, 149_999..150_001] {
            let expected: Vec<_> = range.clone().map(|value| format!("7|{value}")).collect();
            assert_eq!(
                read_range(&download, range, &["P".into(), "n".into()]).await,
                expected
            );
        }
        assert_eq!(read_range(&download, 150_000.., &["p".into()]).await, ["7"]);
        assert!(download.read(150_002.., &[]).is_err());
    }
}

#[tokio::test]
async fn empty_label_opens_no_session() {
    let (client, _directory) = start_server("CREATE TABLE t (n BIGINT)").await;
    let options = SessionOptions {
        label: Some(String::new()),
        ..Default::default()
    };
    let result = client.create_upload(&parse_target("t"), &options).await;
    assert_eq!(result.err().unwrap().kind(), ErrorKind::Invalid);
    assert!(client.list_open_uploads().await.unwrap().is_empty());
}
