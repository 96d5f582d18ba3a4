//! Starts a server for a test, and reads tables back as text.

use std::ops::RangeBounds;

use futures::TryStreamExt;
use tempfile::TempDir;
use tunnel_client::{Client, DownloadSession, Target, Value, text};
use tunnel_server::{Config, Server};

/// Starts a server that lasts as long as the test's runtime, and runs `statements` on it.
///
/// Returns a client and the directory that holds the store.
pub(crate) async fn start_server(statements: &str) -> (Client, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let config = Config {
        listen: "127.0.0.1:0".into(),
        ..Config::new(directory.path().join("store").to_string_lossy())
    };
    let listener = Server::open(config).await.unwrap().listen().await.unwrap();
    let client = Client::connect(&listener.url()).unwrap();
    tokio::spawn(listener.serve(std::future::pending()));
    client.execute(statements).await.unwrap();
    (client, directory)
}

pub(crate) fn parse_target(text: &str) -> Target {
    text.parse().unwrap()
}

/// Returns each row's values as text, separated by `|`.
pub(crate) async fn read_range(
    session: &DownloadSession,
    range: impl RangeBounds<u64>,
    column_names: &[String],
) -> Vec<String> {
    let columns = session
        .target()
        .select_columns(session.schema(), column_names)
        .unwrap();
    let mut batches = session.read(range, column_names).unwrap();
    let mut rows = Vec::new();
    while let Some(batch) = batches.try_next().await.unwrap() {
        for row in 0..batch.num_rows() {
            let fields = batch.columns().iter().zip(&columns).map(|(array, column)| {
                let value = Value::from_array(array, row, &column.data_type);
                text::format_value(&value, &column.data_type)
            });
            rows.push(fields.collect::<Vec<_>>().join("|"));
        }
    }
    rows
}

pub(crate) async fn read_table(client: &Client, table: &str) -> Vec<String> {
    let session = client
        .create_download(&parse_target(table), None)
        .await
        .unwrap();
    read_range(&session, .., &[]).await
}
