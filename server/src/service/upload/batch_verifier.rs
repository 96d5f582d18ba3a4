//! Verifies that the rows of a received batch are valid for a write's columns, key and constraints.

use std::sync::Arc;

use arrow_array::RecordBatch;
use tunnel_codec::{
    EncodedBatch, Layout, RowGroup, decode_row_group, decode_uploaded_batch,
    verify_and_pack_row_group, verify_row_group,
};
use tunnel_proto::InvalidChunkError;
use tunnel_runtime::cpu;
use tunnel_types::Result;

use super::constraints::ConstraintChecker;
use super::digest::{Digests, compute_digest};
use super::records::SessionRecord;
use super::staging::{BatchData, VerifiedBatch};
use super::upsert::{KeyChecker, check_not_partitioned};

/// The CPU-bound work on one batch.
#[derive(Clone)]
pub(crate) struct BatchVerifier {
    pub(crate) layout: Arc<Layout>,
    is_split_by_server: bool,
    /// Set if the chunks are stored as they are, and later merges will search them.
    packs_integers: bool,
    needs_digest: bool,
    needs_order_digest: bool,
    keys: Arc<KeyChecker>,
    /// `None` if there are none, or if they are checked once the server has split the rows.
    constraints: Option<Arc<ConstraintChecker>>,
}

impl BatchVerifier {
    /// `layout` is that of the batches that clients send.
    pub(crate) fn new(record: &SessionRecord, layout: Arc<Layout>) -> Result<Self> {
        let is_split_by_server = record.is_split_by_server();
        let constraints = (!is_split_by_server && !record.constraints.is_empty())
            .then(|| record.build_constraint_checker())
            .transpose()?;
        Ok(Self {
            is_split_by_server,
            packs_integers: record.upsert.is_some() && !is_split_by_server,
            needs_digest: record.needs_digest(),
            needs_order_digest: record.label.is_some() && record.upsert.is_some(),
            keys: Arc::new(KeyChecker::new(record.upsert.as_ref(), &layout)),
            constraints: constraints.map(Arc::new),
            layout,
        })
    }

    pub(crate) async fn estimate_decoded_size(&self, batch: &EncodedBatch) -> Result<usize> {
        if !batch.has_unknown_decoded_size() {
            return batch.estimate_decoded_size_with_layout(&self.layout);
        }
        // Finding the size takes decompressing the batch, which must not block an async worker.
        let layout = self.layout.clone();
        let batch = batch.clone();
        cpu::spawn(move || batch.estimate_decoded_size_with_layout(&layout)).await
    }

    pub(crate) fn verify_batch(&self, batch: EncodedBatch) -> Result<VerifiedBatch> {
        match batch {
            EncodedBatch::Plain(batch) => {
                self.verify_decoded_batch(decode_uploaded_batch(&self.layout, &batch)?)
            }
            EncodedBatch::RowGroup(row_group) if self.is_split_by_server => {
                check_not_partitioned(&row_group)?;
                let batch = decode_row_group(&self.layout, &self.verify_chunks(row_group)?)?;
                Ok(VerifiedBatch {
                    digests: self.inspect_rows(&batch)?,
                    data: BatchData::DecodedWithDictionaries(batch),
                })
            }
            EncodedBatch::RowGroup(row_group) => {
                let row_group = self.verify_chunks(row_group)?;
                let digests = if self.needs_digest || self.constraints.is_some() {
                    self.inspect_rows(&decode_row_group(&self.layout, &row_group)?)?
                } else {
                    Digests::default()
                };
                Ok(VerifiedBatch {
                    data: BatchData::Encoded(row_group),
                    digests,
                })
            }
        }
    }

    fn verify_chunks(&self, mut row_group: RowGroup) -> Result<RowGroup> {
        let result = if self.packs_integers {
            verify_and_pack_row_group(&self.layout, &mut row_group)
        } else {
            verify_row_group(&self.layout, &mut row_group)
        };
        result
            .and_then(|()| self.keys.check_row_group(&self.layout, &row_group))
            .map_err(|error| error.with_source(InvalidChunkError))?;
        Ok(row_group)
    }

    pub(crate) fn verify_decoded_batch(&self, batch: RecordBatch) -> Result<VerifiedBatch> {
        self.keys.check_batch(&self.layout, &batch)?;
        Ok(VerifiedBatch {
            digests: self.inspect_rows(&batch)?,
            data: BatchData::Decoded(batch),
        })
    }

    /// Checks the table's constraints, and returns the digests that the session needs.
    fn inspect_rows(&self, batch: &RecordBatch) -> Result<Digests> {
        if let Some(constraints) = &self.constraints {
            constraints.check_batch(batch)?;
        }
        let mut digests = Digests::default();
        if self.needs_order_digest {
            digests = Digests::with_order(&self.layout, batch);
        } else if self.needs_digest {
            digests.rows = compute_digest(&self.layout, batch);
        }
        Ok(digests)
    }
}
