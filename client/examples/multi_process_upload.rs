//! Four processes each write one block of a session, and their parent commits once.
//!
//! ```text
//! tunnel serve --store ./store &
//! cargo run --example multi_process_upload -- http://127.0.0.1:7470
//! ```

use std::error::Error;
use std::process::Command;

use tunnel_client::{Blocks, Client, CommitOptions, SessionOptions};

const WORKER_COUNT: u32 = 4;
const ROWS_PER_WORKER: u32 = 25_000;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    match &std::env::args().collect::<Vec<_>>()[..] {
        [_, endpoint] => run_coordinator(endpoint).await,
        [_, endpoint, session, block] => run_worker(endpoint, session, block.parse()?).await,
        _ => Err("usage: multi_process_upload ENDPOINT".into()),
    }
}

async fn run_coordinator(endpoint: &str) -> Result<(), Box<dyn Error>> {
    let client = Client::connect(endpoint)?;
    client
        .execute("CREATE TABLE IF NOT EXISTS squares (n BIGINT, square BIGINT)")
        .await?;
    let session = client
        .create_upload(&"squares".parse()?, &SessionOptions::default())
        .await?;

    // A worker needs only the session's id. It could also run on another machine.
    let program = std::env::current_exe()?;
    let session_id = session.id().to_string();
    let workers = (0..WORKER_COUNT).map(|block| {
        Command::new(&program)
            .args([endpoint, &session_id, &block.to_string()])
            .spawn()
    });
    for mut worker in workers.collect::<Result<Vec<_>, _>>()? {
        if !worker.wait()?.success() {
            session.abort().await?;
            return Err("a worker failed, so nothing was committed".into());
        }
    }

    let blocks = Blocks::Ids((0..WORKER_COUNT).map(Into::into).collect());
    let committed = session.commit(blocks, &CommitOptions::default()).await?;
    println!(
        "committed {} rows as version {}",
        committed.rows, committed.version
    );
    Ok(())
}

async fn run_worker(endpoint: &str, session: &str, block: u32) -> Result<(), Box<dyn Error>> {
    let session = Client::connect(endpoint)?
        .attach_upload(session.parse()?)
        .await?;
    let mut writer = session.block(block);
    for n in (block * ROWS_PER_WORKER..(block + 1) * ROWS_PER_WORKER).map(i64::from) {
        writer.write_record([n.into(), (n * n).into()]).await?;
    }
    writer.finish().await?;
    Ok(())
}
