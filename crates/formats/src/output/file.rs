//! The size, row count and framing of one output file. It does no I/O.

use bytes::Bytes;
use tunnel_runtime::cpu;
use tunnel_types::{PartitionValues, Result, bail};

use super::framing::Framing;
use super::segment::SegmentBody;

pub(super) struct OutputFile {
    /// The path within the directory, or empty if the output is a single file.
    pub(super) name: String,
    pub(super) partition_values: PartitionValues,
    /// The bytes returned to the caller so far, which is the offset of the next write.
    pub(super) size_bytes: u64,
    pub(super) row_count: u64,
    /// Precedes the first segment, and is empty once it has been returned.
    pending_header: Bytes,
    /// `None` once the file is finished.
    framing: Option<Framing>,
    max_footer_bytes: u64,
}

impl OutputFile {
    pub(super) fn new(
        name: String,
        partition_values: PartitionValues,
        framing: Framing,
        header: Bytes,
        max_footer_bytes: u64,
    ) -> Self {
        Self {
            name,
            partition_values,
            size_bytes: 0,
            row_count: 0,
            pending_header: header,
            framing: Some(framing),
            max_footer_bytes,
        }
    }

    pub(super) fn pending_header(&self) -> &Bytes {
        &self.pending_header
    }

    pub(super) fn is_finished(&self) -> bool {
        self.framing.is_none()
    }

    /// Returns an upper bound on the file's final size if `body` were its last segment.
    pub(super) fn estimate_size_with(&self, body: &SegmentBody) -> u64 {
        self.size_bytes + self.max_footer_bytes + body.size_bytes() + body.estimate_footer_bytes()
    }

    /// Accounts for a segment, and returns the bytes to append for it.
    pub(super) fn add_segment(
        &mut self,
        body: SegmentBody,
        row_count: usize,
    ) -> Result<Vec<Bytes>> {
        let Some(framing) = &mut self.framing else {
            bail!(Internal, "a segment was added to a finished file");
        };
        self.max_footer_bytes += body.estimate_footer_bytes();
        let offset = self.size_bytes + self.pending_header.len() as u64;
        let buffers = framing.add_segment(body, offset)?;
        self.row_count += row_count as u64;
        Ok(self.prepare_append(buffers))
    }

    /// Does what [`Self::add_segment`] does, but on the CPU pool if the rows are not yet encoded.
    pub(super) async fn encode_segment(
        &mut self,
        body: SegmentBody,
        row_count: usize,
    ) -> Result<Vec<Bytes>> {
        let needs_encoding = matches!(body, SegmentBody::SheetRows(_));
        let Some(mut framing) = self.framing.take_if(|_| needs_encoding) else {
            return self.add_segment(body, row_count);
        };
        let offset = self.size_bytes;
        let encode = move || Ok((framing.add_segment(body, offset)?, framing));
        let (buffers, framing) = cpu::spawn(encode).await?;
        self.framing = Some(framing);
        self.row_count += row_count as u64;
        Ok(self.prepare_append(buffers))
    }

    /// Returns the bytes that end the file, after the header if the file has no segment.
    pub(super) fn finish(&mut self) -> Result<Vec<Bytes>> {
        let Some(framing) = self.framing.take() else {
            bail!(Internal, "a file was finished twice");
        };
        Ok(self.prepare_append(framing.finish()?))
    }

    /// Prepends any pending header to `buffers`, and adds them to the file's size.
    fn prepare_append(&mut self, mut buffers: Vec<Bytes>) -> Vec<Bytes> {
        buffers.insert(0, std::mem::take(&mut self.pending_header));
        self.size_bytes += buffers
            .iter()
            .map(|buffer| buffer.len() as u64)
            .sum::<u64>();
        buffers
    }
}
