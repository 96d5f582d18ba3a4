//! The bytes around a file's segments: the headers and footers of Parquet, Arrow IPC and workbooks.

use arrow_ipc::convert::IpcSchemaEncoder;
use arrow_ipc::writer::{DictionaryTracker, IpcDataGenerator, IpcWriteOptions};
use arrow_ipc::{Block, Footer, FooterArgs, MetadataVersion};
use arrow_schema::{Schema, SchemaRef};
use bytes::Bytes;
use tunnel_codec::FileBuilder;
use tunnel_types::{Result, bail};

use super::segment::{SegmentBody, serialize_ipc_message};
use super::workbook::WorkbookWriter;

const ARROW_MAGIC: &[u8] = b"ARROW1";
/// The magic number, padded to 8 bytes.
pub(super) const ARROW_FILE_PREFIX: &[u8] = b"ARROW1\0\0";
const ARROW_END_OF_STREAM: &[u8] = &[0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0];

/// The state from which a file's footer is built.
pub(super) enum Framing {
    Text,
    Parquet(FileBuilder),
    ArrowFile {
        schema: SchemaRef,
        blocks: Vec<Block>,
    },
    ArrowStream,
    Workbook(Box<WorkbookWriter>),
}

impl Framing {
    /// Records a segment that starts at `offset`, and returns the bytes to append for it.
    pub(super) fn add_segment(&mut self, body: SegmentBody, offset: u64) -> Result<Vec<Bytes>> {
        match (self, body) {
            (Self::Text, SegmentBody::Text(bytes))
            | (Self::ArrowStream, SegmentBody::IpcMessage { bytes, .. }) => Ok(vec![bytes]),
            (Self::Parquet(builder), SegmentBody::RowGroup(row_group)) => builder.push(row_group),
            (
                Self::ArrowFile { blocks, .. },
                SegmentBody::IpcMessage {
                    bytes,
                    metadata_bytes,
                },
            ) => {
                let body_bytes = bytes.len() - metadata_bytes;
                blocks.push(Block::new(
                    offset as i64,
                    metadata_bytes as i32,
                    body_bytes as i64,
                ));
                Ok(vec![bytes])
            }
            (Self::Workbook(writer), SegmentBody::SheetRows(batch)) => {
                Ok(vec![writer.write_batch(&batch)?])
            }
            _ => bail!(Internal, "a segment's format differs from its file's"),
        }
    }

    /// Returns the bytes that end the file.
    pub(super) fn finish(self) -> Result<Vec<Bytes>> {
        match self {
            Self::Text => Ok(Vec::new()),
            Self::Parquet(builder) => builder.finish(),
            Self::ArrowFile { schema, blocks } => Ok(vec![build_arrow_footer(&schema, &blocks)]),
            Self::ArrowStream => Ok(vec![ARROW_END_OF_STREAM.into()]),
            Self::Workbook(writer) => Ok(vec![writer.finish()?]),
        }
    }
}

/// Returns the IPC message that starts an Arrow stream.
pub(super) fn build_schema_message(schema: &Schema) -> Result<Bytes> {
    let message = IpcDataGenerator::default().schema_to_bytes_with_dictionary_tracker(
        schema,
        &mut DictionaryTracker::new(false),
        &IpcWriteOptions::default(),
    );
    serialize_ipc_message(message).map(|(bytes, _)| bytes)
}

fn build_arrow_footer(schema: &Schema, blocks: &[Block]) -> Bytes {
    let mut builder = flatbuffers::FlatBufferBuilder::new();
    let record_batches = builder.create_vector(blocks);
    let dictionaries = builder.create_vector::<Block>(&[]);
    let schema = IpcSchemaEncoder::new().schema_to_fb_offset(&mut builder, schema);
    let arguments = FooterArgs {
        version: MetadataVersion::V5,
        schema: Some(schema),
        dictionaries: Some(dictionaries),
        recordBatches: Some(record_batches),
        custom_metadata: None,
    };
    let root = Footer::create(&mut builder, &arguments);
    builder.finish(root, None);
    let footer = builder.finished_data();
    let footer_length = (footer.len() as i32).to_le_bytes();
    [ARROW_END_OF_STREAM, footer, &footer_length, ARROW_MAGIC]
        .concat()
        .into()
}
