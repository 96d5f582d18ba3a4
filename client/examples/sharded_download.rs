//! Four readers each read one shard of one version of a table, unaffected by concurrent writes.
//!
//! ```text
//! cargo run --example sharded_download -- http://127.0.0.1:7470 squares
//! ```

use std::error::Error;

use futures::TryStreamExt;
use tunnel_client::{Client, SessionId, Shard};

const READER_COUNT: u32 = 4;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, endpoint, table] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: sharded_download ENDPOINT TABLE".into());
    };
    let session = Client::connect(endpoint)?
        .create_download(&table.parse()?, None)
        .await?;
    let readers = (0..READER_COUNT).map(|index| read_shard(endpoint, session.id(), index));
    let row_counts = futures::future::try_join_all(readers).await?;
    session.close().await?;
    println!(
        "read {} rows of version {} as {row_counts:?}",
        row_counts.iter().sum::<usize>(),
        session.version()
    );
    Ok(())
}

/// Needs only the session's id, so it could also run in another process.
async fn read_shard(endpoint: &str, id: SessionId, index: u32) -> tunnel_client::Result<usize> {
    let session = Client::connect(endpoint)?.attach_download(id).await?;
    let rows = Shard::new(index, READER_COUNT)?.of(session.rows());
    session
        .read(rows, &[])?
        .try_fold(0, async |count, batch| Ok(count + batch.num_rows()))
        .await
}
