//! Reads one range of a download's rows, and resumes a failed stream at the first missing row.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::mpsc;
use tunnel_codec::stream::{DecodeEvent, StreamDecoder, StreamMessage};
use tunnel_codec::{BatchEncoding, EncodedBatch};
use tunnel_proto::{status_to_error, v1};
use tunnel_types::{ErrorKind, Result, SessionId, bail, error};

use super::local_read::read_local_row_group;
use crate::transport::{Stub, Transport};

/// How a stream ended, if the call did not fail.
enum ReadOutcome {
    Complete,
    /// The server sent the location of a row group that this process cannot read or verify.
    UnreadableFile,
}

pub(super) struct RangeReader {
    pub(super) session_id: SessionId,
    /// The status whose filter each request repeats, if the session has no stored record.
    pub(super) repeated_status: Option<Arc<v1::Download>>,
    pub(super) column_names: Vec<String>,
    pub(super) encoding: BatchEncoding,
    pub(super) skips_compression: bool,
    /// The rows that have not been sent to `output` yet.
    pub(super) remaining_rows: Range<u64>,
    pub(super) output: mpsc::Sender<EncodedBatch>,
}

impl RangeReader {
    /// Sends the range's batches to `output` in order, each exactly once.
    pub(super) async fn read_with_retry(mut self, transport: Arc<Transport>) -> Result<()> {
        let mut retry = transport.start_call();
        loop {
            let mut connection = transport.acquire_connection(&retry).await?;
            let first_row = self.remaining_rows.start;
            // Without a lease, only an open stream protects the files from a vacuum.
            let local_port = connection.get_local_port().filter(|_| {
                !self.session_id.is_unleased() && !transport.has_failed_local_read.load(Relaxed)
            });
            let result = self
                .read_remaining_rows(&mut connection.stub, local_port)
                .await;
            let error = match connection.release(result) {
                Ok(ReadOutcome::Complete) => return Ok(()),
                // The server can send those rows, or report what is wrong with the file.
                Ok(ReadOutcome::UnreadableFile) => {
                    transport.has_failed_local_read.store(true, Relaxed);
                    continue;
                }
                Err(error) => error,
            };
            if self.remaining_rows.start > first_row {
                retry.reset();
            }
            retry.wait(error).await?;
        }
    }

    fn count_remaining_rows(&self) -> u64 {
        self.remaining_rows.end - self.remaining_rows.start
    }

    async fn read_remaining_rows(
        &mut self,
        stub: &mut Stub,
        local_port: Option<u16>,
    ) -> Result<ReadOutcome> {
        let status = self.repeated_status.as_deref();
        let request = v1::ReadRangeRequest {
            session: self.session_id.into(),
            start: self.remaining_rows.start,
            count: Some(self.count_remaining_rows()),
            columns: self.column_names.clone(),
            form: v1::Form::from(self.encoding).into(),
            predicate: status.map_or_else(String::new, |status| status.predicate.clone()),
            limit: status.and_then(|status| status.limit),
            skip_compression: self.skips_compression,
            local_port: local_port.map(u32::from),
        };
        let mut responses = stub
            .read_range(request)
            .await
            .map_err(status_to_error)?
            .into_inner();
        let mut decoder = StreamDecoder::default();
        while let Some(response) = responses.message().await.map_err(status_to_error)?
            && let Some(part) = response.part
        {
            let message = StreamMessage::try_from(part)?;
            let is_trailer = matches!(message, StreamMessage::Trailer(_));
            let result = match message {
                StreamMessage::RowGroupHeader(header)
                    if let Some(locations) = local_port.and(header.locations.clone()) =>
                {
                    match read_local_row_group(&mut decoder, header, locations).await {
                        Ok(event) => Ok(event),
                        Err(_) => return Ok(ReadOutcome::UnreadableFile),
                    }
                }
                message => decoder.push(message),
            };
            match result {
                Ok(DecodeEvent::Pending) => {}
                Ok(DecodeEvent::Batch(batch)) => self.forward_batch(batch).await?,
                Ok(DecodeEvent::End(_)) if self.remaining_rows.is_empty() => {
                    return Ok(ReadOutcome::Complete);
                }
                Ok(DecodeEvent::End(_)) => bail!(
                    Damaged,
                    "row count mismatch: the server ended a range {} rows early; download again",
                    self.count_remaining_rows()
                ),
                // Forwarded rows cannot be retracted, so a trailer that contradicts them is not retryable.
                Err(error) if is_trailer => return Err(error.with_kind(ErrorKind::Damaged)),
                Err(error) => return Err(error),
            }
        }
        bail!(Checksum, "a range ended without its trailer")
    }

    async fn forward_batch(&mut self, batch: EncodedBatch) -> Result<()> {
        let row_count = batch.row_count() as u64;
        if row_count > self.count_remaining_rows() {
            bail!(
                Damaged,
                "row count mismatch: the server sent a batch of {row_count} rows, but {} remained in the range; download again",
                self.count_remaining_rows()
            );
        }
        self.remaining_rows.start += row_count;
        self.output
            .send(batch)
            .await
            .map_err(|_| error!(Interrupted, "the range's consumer was dropped"))
    }
}
