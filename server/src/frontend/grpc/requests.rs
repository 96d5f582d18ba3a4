//! Converts `tunnel.v1` requests to domain types.

use std::net::SocketAddr;

use tunnel_codec::wire::parse_batch_encoding;
use tunnel_proto::v1::write_block_request::Part;
use tunnel_proto::{decode_schema_mode, decode_target, decode_write_mode, v1};
use tunnel_types::{BlockId, Error, Result, Schema, Shard, Target, VersionRef, bail};

use crate::service::download::{DownloadRequest, ReadRangeRequest, RowFilter};
use crate::service::maintenance::{CheckRequest, VacuumRequest};
use crate::service::migration::MoveRequest;
use crate::service::token::CreateTokenRequest;
use crate::service::upload::{
    BlockHeader, BlockInfo, ChannelOffset, CommitRequest, CreateUploadRequest, FinishShardRequest,
};

impl TryFrom<v1::CreateUploadRequest> for CreateUploadRequest {
    type Error = Error;

    fn try_from(request: v1::CreateUploadRequest) -> Result<Self> {
        Ok(Self {
            target: decode_target(request.target)?,
            mode: decode_write_mode(request.mode)?,
            label: Some(request.label),
            new_table_schema: request.create.map(Schema::try_from).transpose()?,
            new_table_store: Some(request.store).filter(|name| !name.is_empty()),
            existing_partitions_only: request.existing_partitions_only,
            schema_mode: decode_schema_mode(request.schema_mode)?,
            input_schema: request.input_schema.map(Schema::try_from).transpose()?,
            upsert: request.upsert.map(Into::into),
        })
    }
}

/// Decodes the first message of a block's stream, which is `None` if the stream is empty.
pub(super) fn decode_block_header(message: Option<v1::WriteBlockRequest>) -> Result<BlockHeader> {
    let Some(Part::Header(header)) = message.and_then(|message| message.part) else {
        bail!(Invalid, "a block's first message must be its header");
    };
    Ok(BlockHeader {
        session_id: header.session.parse()?,
        block_id: BlockId(header.block),
        is_replacement: header.replace,
        source: header.source,
    })
}

impl TryFrom<v1::FinishShardRequest> for FinishShardRequest {
    type Error = Error;

    fn try_from(request: v1::FinishShardRequest) -> Result<Self> {
        Ok(Self {
            session_id: request.session.parse()?,
            shard: Shard::new(request.shard, request.shards)?,
            block_ids: request.blocks.into_iter().map(BlockId).collect(),
            input_fingerprint: request.input,
        })
    }
}

impl From<v1::Block> for BlockInfo {
    fn from(block: v1::Block) -> Self {
        Self {
            block_id: BlockId(block.block),
            attempt_number: block.attempt,
            is_sealed: block.sealed,
            row_count: block.rows,
            crc: block.crc32,
            size_bytes: block.bytes,
            source: block.source,
        }
    }
}

impl TryFrom<v1::CommitRequest> for CommitRequest {
    type Error = Error;

    fn try_from(request: v1::CommitRequest) -> Result<Self> {
        Ok(Self {
            session_id: request.session.parse()?,
            receipts: request.receipts.into_iter().map(Into::into).collect(),
            block_ids: request.blocks.into_iter().map(BlockId).collect(),
            includes_all_blocks: request.all,
            expected_row_count: request.expect_rows,
            discard_unlisted: request.discard_unnamed,
            allow_empty: request.allow_empty,
            if_version: request.if_version.map(|version| VersionRef {
                version,
                table_id: request.if_table_id,
            }),
            channel_offset: ChannelOffset::from_parts(request.channel.as_deref(), request.offset)?,
            load_update: request.load_update.map(TryInto::try_into).transpose()?,
        })
    }
}

impl TryFrom<v1::CreateDownloadRequest> for DownloadRequest {
    type Error = Error;

    fn try_from(request: v1::CreateDownloadRequest) -> Result<Self> {
        let since_version = Some(request.since_version).filter(|text| !text.is_empty());
        Ok(Self {
            target: decode_target(request.target)?,
            version: request.version,
            as_of: request.as_of,
            since_version: since_version.map(|text| text.parse()).transpose()?,
            changes: request.changes,
            allows_inline_rows: request.allow_inline_rows,
            filter: decode_row_filter(request.predicate, request.limit),
        })
    }
}

impl TryFrom<v1::ReadRangeRequest> for ReadRangeRequest {
    type Error = Error;

    fn try_from(request: v1::ReadRangeRequest) -> Result<Self> {
        Ok(Self {
            session_id: request.session.parse()?,
            start_row: request.start,
            row_count: request.count,
            columns: request.columns,
            encoding: parse_batch_encoding(request.form)?,
            skips_compression: request.skip_compression,
            filter: decode_row_filter(request.predicate, request.limit),
        })
    }
}

/// Returns whether the client asks for the locations of chunks, and has no proxy before the server.
pub(super) fn is_local_read(request: &tonic::Request<v1::ReadRangeRequest>) -> bool {
    let peer = request.extensions().get::<SocketAddr>();
    let is_direct = |port| port == 0 || peer.is_some_and(|peer| u32::from(peer.port()) == port);
    request.get_ref().local_port.is_some_and(is_direct)
}

fn decode_row_filter(predicate: String, limit: Option<u64>) -> RowFilter {
    RowFilter {
        predicate: Some(predicate).filter(|text| !text.is_empty()),
        limit,
    }
}

impl TryFrom<v1::VacuumRequest> for VacuumRequest {
    type Error = Error;

    fn try_from(request: v1::VacuumRequest) -> Result<Self> {
        Ok(Self {
            target: request.target.map(Target::try_from).transpose()?,
            retain_seconds: request.retain_seconds,
            retain_log_seconds: request.retain_log_seconds,
            delete: request.delete,
        })
    }
}

impl TryFrom<v1::CheckRequest> for CheckRequest {
    type Error = Error;

    fn try_from(request: v1::CheckRequest) -> Result<Self> {
        Ok(Self {
            target: request.target.map(Target::try_from).transpose()?,
            version: request.version,
            read_data: request.read_data,
        })
    }
}

impl TryFrom<v1::MoveTableRequest> for MoveRequest {
    type Error = Error;

    fn try_from(request: v1::MoveTableRequest) -> Result<Self> {
        Ok(Self {
            target: decode_target(request.target)?,
            store: request.store,
            bytes_per_second: request.bytes_per_second,
        })
    }
}

impl From<v1::CreateTokenRequest> for CreateTokenRequest {
    fn from(request: v1::CreateTokenRequest) -> Self {
        Self {
            name: request.name,
            grants: request.grants,
            lifetime_seconds: request.lifetime_seconds,
            has_access_key: request.access_key,
        }
    }
}
