//! Identifies a tunnel call by its method, path and parameters.

use http::Method;

use crate::frontend::maxcompute::parameters::Parameters;
use crate::frontend::maxcompute::resource::Resource;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TunnelCall {
    CreateUpload,
    GetUpload,
    WriteBlock,
    CommitUpload,
    CreateDownload,
    GetDownload,
    ReadRange,
    /// The first rows as CSV.
    Head,
    /// The first rows as an Arrow IPC stream.
    Preview,
    CreateStream,
    /// Also an abort, since a stream session stores nothing.
    GetStream,
    FlushStream,
    CreateUpsert,
    GetUpsert,
    FlushUpsert,
    CommitUpsert,
    AbortUpsert,
}

impl TunnelCall {
    /// Returns `None` for any other request.
    pub(in crate::frontend::maxcompute) fn classify(
        method: &Method,
        resource: &Resource,
        parameters: &Parameters,
    ) -> Option<Self> {
        use Resource::{Instance, Preview, Streams, Table, Upserts};

        let has = |name| parameters.contains(name);
        Some(match (resource, method.as_str()) {
            (Table(_), "POST") if has("uploads") => Self::CreateUpload,
            (Table(_), "GET") if has("uploadid") => Self::GetUpload,
            (Table(_), "PUT") if has("uploadid") => Self::WriteBlock,
            (Table(_), "POST") if has("uploadid") => Self::CommitUpload,
            (Table(_) | Instance(_), "POST") if has("downloads") => Self::CreateDownload,
            (Table(_) | Instance(_), "GET") if has("downloadid") && has("data") => Self::ReadRange,
            (Table(_) | Instance(_), "GET") if has("downloadid") => Self::GetDownload,
            (Table(_), "GET") if has("data") => Self::Head,
            (Preview(_), "GET") => Self::Preview,
            (Streams(_), "GET" | "POST") if has("uploadid") => Self::GetStream,
            (Streams(_), "POST") => Self::CreateStream,
            (Streams(_), "PUT") => Self::FlushStream,
            (Upserts(_), "POST") if has("upsertid") => Self::CommitUpsert,
            (Upserts(_), "POST") => Self::CreateUpsert,
            (Upserts(_), "GET") => Self::GetUpsert,
            (Upserts(_), "PUT") => Self::FlushUpsert,
            (Upserts(_), "DELETE") => Self::AbortUpsert,
            _ => return None,
        })
    }

    /// The name of the call in logs and metrics.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::CreateUpload => "MaxComputeCreateUpload",
            Self::GetUpload => "MaxComputeGetUpload",
            Self::WriteBlock => "MaxComputeWriteBlock",
            Self::CommitUpload => "MaxComputeCommitUpload",
            Self::CreateDownload => "MaxComputeCreateDownload",
            Self::GetDownload => "MaxComputeGetDownload",
            Self::ReadRange => "MaxComputeReadRange",
            Self::Head => "MaxComputeHead",
            Self::Preview => "MaxComputePreview",
            Self::CreateStream => "MaxComputeCreateStream",
            Self::GetStream => "MaxComputeGetStream",
            Self::FlushStream => "MaxComputeFlushStream",
            Self::CreateUpsert => "MaxComputeCreateUpsert",
            Self::GetUpsert => "MaxComputeGetUpsert",
            Self::FlushUpsert => "MaxComputeFlushUpsert",
            Self::CommitUpsert => "MaxComputeCommitUpsert",
            Self::AbortUpsert => "MaxComputeAbortUpsert",
        }
    }

    /// Whether clients send the call to the service endpoint, whose errors are XML.
    pub(crate) fn has_xml_errors(self) -> bool {
        self == Self::Head
    }
}
