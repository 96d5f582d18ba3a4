//! The background task that streams one block to the server, and resends it until there is a receipt.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, stream};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tunnel_codec::EncodedBatch;
use tunnel_codec::stream::{StreamEncoder, StreamMessage};
use tunnel_proto::limits::MAX_MESSAGE_BYTES;
use tunnel_proto::status_to_error;
use tunnel_proto::v1::{Block, BlockHeader, WriteBlockRequest, write_block_request};
use tunnel_types::limits::MIB;
use tunnel_types::{Result, bail};

use super::replay::ReplayBuffer;
use crate::transport::Transport;

/// The interval at which an idle stream sends an empty message, so that the server keeps it open.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(15);
/// An upper bound on what a message adds to a plain batch's bytes.
const MESSAGE_OVERHEAD_BYTES: usize = 64;

/// What a block writer queues for its stream.
pub(super) enum BlockItem {
    /// Batches that may still be encoding on the CPU pool.
    Batches(BoxFuture<'static, Result<Vec<EncodedBatch>>>),
    End,
}

pub(super) struct BlockStream {
    header: BlockHeader,
    items: mpsc::Receiver<BlockItem>,
    /// Received from `items`, and not yet in `replay_buffer`.
    pending_item: Option<BlockItem>,
    encoder: StreamEncoder,
    replay_buffer: ReplayBuffer,
    has_all_batches: bool,
}

impl BlockStream {
    pub(super) fn new(header: BlockHeader, items: mpsc::Receiver<BlockItem>) -> Self {
        Self {
            header,
            items,
            pending_item: None,
            encoder: StreamEncoder::default(),
            replay_buffer: ReplayBuffer::default(),
            has_all_batches: false,
        }
    }

    /// Sends the block, from its start after each transient error, and returns its receipt.
    pub(super) async fn send_with_retry(mut self, transport: Arc<Transport>) -> Result<Block> {
        // Wait for the first item, so that a writer that starts slowly holds nothing on the server.
        self.pending_item = self.items.recv().await;
        let mut retry = transport.start_call();
        let mut previous_message_count = 0;
        loop {
            let mut connection = transport.acquire_connection(&retry).await?;
            let (request_sender, mut requests) = mpsc::channel(2);
            let call_ended = CancellationToken::new();
            let call = connection
                .stub
                .write_block(stream::poll_fn(move |context| requests.poll_recv(context)))
                .map(|response| {
                    response
                        .map(tonic::Response::into_inner)
                        .map_err(status_to_error)
                })
                .inspect(|_| call_ended.cancel());
            // `send_requests` is signalled and never dropped, since it may hold rows that are not yet buffered.
            let (call_result, send_result) =
                tokio::join!(call, self.send_requests(request_sender, &call_ended));
            send_result?;
            match connection.release(call_result) {
                Ok(receipt) => return Ok(receipt),
                Err(error) => {
                    if self.replay_buffer.len() > previous_message_count {
                        previous_message_count = self.replay_buffer.len();
                        retry.reset();
                    }
                    retry.wait(error).await?;
                }
            }
        }
    }

    /// Sends the block from its start, until it is complete or the call has ended.
    async fn send_requests(
        &mut self,
        sender: mpsc::Sender<WriteBlockRequest>,
        call_ended: &CancellationToken,
    ) -> Result<()> {
        let try_send = async |request| {
            let result = call_ended.run_until_cancelled(sender.send(request)).await;
            matches!(result, Some(Ok(())))
        };
        let header = WriteBlockRequest {
            part: Some(write_block_request::Part::Header(self.header.clone())),
        };
        let mut is_open = try_send(header).await;
        let mut sent_count = 0;
        while is_open {
            if sent_count < self.replay_buffer.len() {
                is_open = try_send(self.replay_buffer.get(sent_count).await?).await;
                sent_count += 1;
            } else if self.has_all_batches {
                try_send(StreamMessage::Trailer(self.encoder.trailer()).into()).await;
                break;
            } else if let Some(item) = self.pending_item.take() {
                self.buffer_item(item).await?;
            } else {
                let next_item = timeout(HEARTBEAT_INTERVAL, self.items.recv());
                match call_ended.run_until_cancelled(next_item).await {
                    Some(Ok(Some(item))) => self.pending_item = Some(item),
                    Some(Err(_elapsed)) => {
                        is_open =
                            try_send(StreamMessage::ChunkData(Default::default()).into()).await;
                    }
                    Some(Ok(None)) | None => break,
                }
            }
        }
        Ok(())
    }

    async fn buffer_item(&mut self, item: BlockItem) -> Result<()> {
        match item {
            BlockItem::End => self.has_all_batches = true,
            BlockItem::Batches(batches) => {
                for batch in batches.await? {
                    validate_message_size(&batch)?;
                    self.replay_buffer
                        .extend(self.encoder.encode(batch))
                        .await?;
                }
            }
        }
        Ok(())
    }
}

/// A plain batch is one message, and the encoder splits batches down to single rows.
pub(crate) fn validate_message_size(batch: &EncodedBatch) -> Result<()> {
    if let EncodedBatch::Plain(batch) = batch
        && batch.data.len() + MESSAGE_OVERHEAD_BYTES > MAX_MESSAGE_BYTES
    {
        bail!(
            Limit,
            "a row of {} bytes is larger than the {} MiB limit of a plain batch; use `compress=auto`",
            batch.data.len(),
            MAX_MESSAGE_BYTES / MIB
        );
    }
    Ok(())
}
