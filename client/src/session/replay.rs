//! Retains a block's messages until its receipt arrives, so that a failed stream can be resent.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use tunnel_codec::stream::StreamMessage;
use tunnel_proto::v1::WriteBlockRequest;
use tunnel_runtime::run_blocking;
use tunnel_types::limits::MIB;
use tunnel_types::{Error, Result, error};

/// Later messages are spilled to a temporary file.
const MAX_IN_MEMORY_BYTES: usize = 64 * MIB;

/// A sequence of messages: first those in memory, and then those in the spill file.
#[derive(Default)]
pub(super) struct ReplayBuffer {
    in_memory_requests: Vec<WriteBlockRequest>,
    total_bytes: usize,
    spill_file: Option<Arc<File>>,
    spilled_end_offsets: Vec<u64>,
}

impl ReplayBuffer {
    pub(super) fn len(&self) -> usize {
        self.in_memory_requests.len() + self.spilled_end_offsets.len()
    }

    pub(super) async fn extend(&mut self, messages: Vec<StreamMessage>) -> Result<()> {
        let requests: Vec<_> = messages.into_iter().map(WriteBlockRequest::from).collect();
        self.total_bytes += requests.iter().map(Message::encoded_len).sum::<usize>();
        if self.total_bytes <= MAX_IN_MEMORY_BYTES {
            self.in_memory_requests.extend(requests);
            return Ok(());
        }
        let file = match &self.spill_file {
            Some(file) => file.clone(),
            None => {
                let file = tempfile::tempfile().map_err(to_spill_error)?;
                self.spill_file.insert(Arc::new(file)).clone()
            }
        };
        let mut offset = self.spilled_end_offsets.last().copied().unwrap_or(0);
        let write_request = move |request: WriteBlockRequest| {
            let bytes = request.encode_to_vec();
            file.write_all_at(&bytes, offset).map_err(to_spill_error)?;
            offset += bytes.len() as u64;
            Ok(offset)
        };
        let end_offsets: Vec<_> =
            run_blocking(move || requests.into_iter().map(write_request).collect()).await?;
        self.spilled_end_offsets.extend(end_offsets);
        Ok(())
    }

    pub(super) async fn get(&self, index: usize) -> Result<WriteBlockRequest> {
        let spilled_index = index.checked_sub(self.in_memory_requests.len());
        let Some((spilled_index, file)) = spilled_index.zip(self.spill_file.clone()) else {
            return Ok(self.in_memory_requests[index].clone());
        };
        let start = spilled_index
            .checked_sub(1)
            .map_or(0, |previous| self.spilled_end_offsets[previous]);
        let end = self.spilled_end_offsets[spilled_index];
        run_blocking(move || {
            let mut bytes = vec![0; (end - start) as usize];
            file.read_exact_at(&mut bytes, start)
                .map_err(to_spill_error)?;
            WriteBlockRequest::decode(Bytes::from(bytes))
                .map_err(|cause| to_spill_error(cause.into()))
        })
        .await
    }
}

fn to_spill_error(cause: io::Error) -> Error {
    error!(
        Storage,
        "cannot buffer a large block in {} for retries: {cause}; set TMPDIR, or write smaller blocks",
        std::env::temp_dir().display()
    )
    .with_source(cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn messages_keep_their_order_across_a_spill() {
        let messages = ["a", "bb", "ccc", "dddd"].map(|text| StreamMessage::ChunkData(text.into()));
        let mut buffer = ReplayBuffer::default();
        buffer.extend(messages[..1].into()).await.unwrap();
        buffer.total_bytes = MAX_IN_MEMORY_BYTES;
        buffer.extend(messages[1..3].into()).await.unwrap();
        buffer.extend(messages[3..].into()).await.unwrap();

        assert_eq!(buffer.in_memory_requests.len(), 1);
        assert_eq!(buffer.len(), messages.len());
        for (index, message) in messages.into_iter().enumerate() {
            assert_eq!(buffer.get(index).await.unwrap(), message.into());
        }
    }
}
