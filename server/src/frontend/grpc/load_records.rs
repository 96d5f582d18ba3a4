//! Converts the messages of load records.

use tunnel_proto::{decode_target, v1};
use tunnel_table::load_records::LoadName;
use tunnel_types::{Error, Result};

use crate::service::maintenance::{LoadRecordInfo, LoadedFilesRequest};
use crate::service::upload::LoadUpdate;

impl TryFrom<v1::LoadUpdate> for LoadUpdate {
    type Error = Error;

    fn try_from(update: v1::LoadUpdate) -> Result<Self> {
        Ok(Self {
            name: LoadName::parse(&update.name)?,
            revision: update.revision,
            value: update.value,
            page_checksums: update.page_ids,
            replaces_files: update.replace_files,
        })
    }
}

impl TryFrom<v1::ReadLoadedFilesRequest> for LoadedFilesRequest {
    type Error = Error;

    fn try_from(request: v1::ReadLoadedFilesRequest) -> Result<Self> {
        Ok(Self {
            table_name: decode_target(request.target)?.into_table_name()?,
            name: LoadName::parse(&request.name)?,
            revision: request.revision,
            page_index: request.page_index as usize,
        })
    }
}

impl From<LoadRecordInfo> for v1::LoadRecord {
    fn from(info: LoadRecordInfo) -> Self {
        let state = info.state;
        Self {
            name: state.record.name.as_str().into(),
            revision: state.revision,
            version: state.version,
            overwritten_version: state.overwritten_version,
            has_overwrite_rows: state.has_overwrite_rows,
            value: state.record.value,
            page_count: state.record.segments.len() as u32,
            has_primary_key: info.has_primary_key,
        }
    }
}
