//! Decodes a request's rows as they arrive, on the CPU pool.

use std::time::Duration;

use arrow_array::RecordBatch;
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use http::header::CONTENT_ENCODING;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::{Instant, timeout, timeout_at};
use tunnel_maxcompute::{BodyDecoder, ContentEncoding, DecodeStep};
use tunnel_runtime::{MemoryPool, cpu};
use tunnel_types::limits::MIB;
use tunnel_types::{Column, Result, bail};

use super::body_memory::BodyMemory;
use super::session::{get_header, get_wire_format};
use crate::frontend::maxcompute::request::ApiRequest;
use crate::service::upload::{BlockMessage, DeferredBatch};

/// One task on the CPU pool decodes this much input, or what has arrived within [`INPUT_DELAY`].
const INPUT_STEP_BYTES: usize = MIB / 4;
const INPUT_DELAY: Duration = Duration::from_millis(200);
const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) enum BodyEvent {
    Batch(DecodedBatch),
    /// More of the body has arrived.
    Progress,
    /// The body is complete, and its CRCs and counts are correct.
    End,
}

pub(super) struct DecodedBatch {
    pub(super) rows: RecordBatch,
    /// The CRC of the body up to the end of these rows, or further.
    crc: u32,
    /// The size of the input since the previous batch.
    encoded_bytes: usize,
}

impl From<BodyEvent> for BlockMessage {
    fn from(event: BodyEvent) -> Self {
        match event {
            BodyEvent::Batch(batch) => Self::Deferred(DeferredBatch::from_decoded(
                batch.rows,
                batch.crc,
                batch.encoded_bytes,
            )),
            BodyEvent::Progress => Self::Heartbeat,
            BodyEvent::End => Self::End,
        }
    }
}

/// Returns the events of the body of `request`, whose rows have `columns`. They stop after
/// [`BodyEvent::End`] or an error, and the caller enforces the idle timeout.
pub(super) fn decode_body<'a>(
    request: &'a mut ApiRequest,
    columns: &[Column],
    memory_pool: &'a MemoryPool,
) -> Result<BoxStream<'a, Result<BodyEvent>>> {
    let encoding = ContentEncoding::from_content_encoding(get_header(request, CONTENT_ENCODING))?;
    let decoder = BodyDecoder::new(columns, get_wire_format(request), encoding)?;
    let reader = BodyReader {
        body: &mut request.body,
        memory: BodyMemory::new(memory_pool),
        needs_input: true,
        encoded_bytes: 0,
    };
    let events = stream::try_unfold(Some((reader, decoder)), |state| async {
        let Some((mut reader, decoder)) = state else {
            return Ok(None);
        };
        let (event, decoder) = reader.read_event(decoder).await?;
        let state = (!matches!(event, BodyEvent::End)).then_some((reader, decoder));
        Ok(Some((event, state)))
    });
    Ok(events.boxed())
}

/// Reads the rest of a rejected request, since a client sees the response only after sending it all.
pub(super) async fn discard_body(body: &mut Incoming) {
    let reading = async { while let Some(Ok(_)) = body.frame().await {} };
    let _ = timeout(DISCARD_TIMEOUT, reading).await;
}

struct BodyReader<'a> {
    body: &'a mut Incoming,
    memory: BodyMemory<'a>,
    needs_input: bool,
    encoded_bytes: usize,
}

impl BodyReader<'_> {
    async fn read_event(&mut self, mut decoder: BodyDecoder) -> Result<(BodyEvent, BodyDecoder)> {
        if self.needs_input {
            self.receive_input(&mut decoder).await?;
        }
        self.memory
            .resize_reservation(decoder.buffered_bytes())
            .await?;
        let (step, decoder) = cpu::spawn(move || Ok((decoder.decode()?, decoder))).await?;
        self.needs_input = matches!(step, DecodeStep::NeedsInput);
        let event = match step {
            DecodeStep::Batch(rows) => BodyEvent::Batch(DecodedBatch {
                rows,
                crc: decoder.crc(),
                encoded_bytes: std::mem::take(&mut self.encoded_bytes),
            }),
            DecodeStep::Pending | DecodeStep::NeedsInput => BodyEvent::Progress,
            DecodeStep::End => BodyEvent::End,
        };
        Ok((event, decoder))
    }

    async fn receive_input(&mut self, decoder: &mut BodyDecoder) -> Result<()> {
        let mut next_frame = self.body.frame().await;
        let deadline = Instant::now() + INPUT_DELAY;
        // A copy, since each frame of a few bytes could otherwise keep a whole read buffer alive.
        let mut input = Vec::new();
        while let Some(frame) = &mut next_frame {
            match frame {
                Ok(frame) => input.extend_from_slice(frame.data_ref().map_or(&[], |data| data)),
                Err(cause) => bail!(
                    Checksum,
                    "the request's body is incomplete ({cause}), so none of its rows were stored; send them again"
                ),
            }
            if input.len() >= INPUT_STEP_BYTES {
                break;
            }
            match timeout_at(deadline, self.body.frame()).await {
                Ok(frame) => next_frame = frame,
                Err(_) => break,
            }
        }
        self.encoded_bytes += input.len();
        decoder.push(input.into());
        if next_frame.is_none() {
            decoder.end_input();
        }
        Ok(())
    }
}
