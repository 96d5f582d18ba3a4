//! The calls that open, attach to and list sessions.

use tunnel_proto::v1;
use tunnel_types::{Result, SessionId, Target};

use super::Client;
use crate::session::{
    self, DownloadQuery, DownloadSession, SessionOptions, SmallUpload, UploadSession,
};
use crate::transport::Stub;

impl Client {
    /// Opens an upload session. See [`UploadSession`] for an example.
    ///
    /// # Errors
    ///
    /// `Invalid` if the options break a [rule](SessionOptions::validate) or `target` does not suit
    /// the mode, and `NotFound` if the table does not exist and is not to be created.
    pub async fn create_upload(
        &self,
        target: &Target,
        options: &SessionOptions,
    ) -> Result<UploadSession> {
        options.validate()?;
        UploadSession::create(&self.transport, target, options).await
    }

    /// Begins an append of a few rows that needs no session, with an optional idempotency `label`.
    ///
    /// Returns `None` if the upload needs a session, which then succeeds or reports why not. That is
    /// the case if the table is missing, attached or has a primary key, or if `label` is taken.
    ///
    /// # Errors
    ///
    /// `Invalid` if `label` is empty.
    pub async fn prepare_small_upload(
        &self,
        target: &Target,
        label: Option<&str>,
    ) -> Result<Option<SmallUpload>> {
        let options = SessionOptions {
            label: label.map(Into::into),
            ..SessionOptions::default()
        };
        options.validate()?;
        SmallUpload::prepare(&self.transport, target, label).await
    }

    /// Returns a handle to an existing upload session, which another process may have opened.
    ///
    /// # Errors
    ///
    /// `NotFound` if the server has no such session.
    pub async fn attach_upload(&self, id: SessionId) -> Result<UploadSession> {
        UploadSession::attach(&self.transport, id).await
    }

    /// Returns an upload session's current state and blocks.
    ///
    /// # Errors
    ///
    /// `NotFound` if the server has no such session.
    pub async fn get_upload_status(&self, id: SessionId) -> Result<v1::Upload> {
        session::get_upload_status(&self.transport, id).await
    }

    /// Ends an upload session and deletes its blocks, even if its record is corrupt.
    ///
    /// # Errors
    ///
    /// `NotFound` if the server has no such session, and `Closed`, with no effect, if it was committed.
    pub async fn abort_upload(&self, id: SessionId) -> Result<()> {
        session::abort_upload(&self.transport, id).await
    }

    /// Lists the open upload sessions that the caller may write to, without their blocks.
    ///
    /// # Errors
    ///
    /// Only those [common to all calls](crate#errors).
    pub async fn list_open_uploads(&self) -> Result<Vec<v1::Upload>> {
        let send = async |mut stub: Stub, request| stub.list_uploads(request).await;
        let reply = self
            .transport
            .call_with_retry(v1::ListUploadsRequest {}, send)
            .await?;
        Ok(reply.uploads)
    }

    /// Lists the open download sessions that the caller may see.
    ///
    /// # Errors
    ///
    /// Only those [common to all calls](crate#errors).
    pub async fn list_open_downloads(&self) -> Result<Vec<v1::OpenDownload>> {
        let send = async |mut stub: Stub, request| stub.list_downloads(request).await;
        let reply = self
            .transport
            .call_with_retry(v1::ListDownloadsRequest {}, send)
            .await?;
        Ok(reply.downloads)
    }

    /// Opens a download session that pins one version. `query` is a [`DownloadQuery`], or an
    /// `Option<u64>` that is only its version.
    ///
    /// # Errors
    ///
    /// - `NotFound` if the table, partition or version does not exist.
    /// - `Invalid` if the predicate does not fit the table's columns.
    /// - `Unsupported` if the server is too old for an option of `query`.
    pub async fn create_download(
        &self,
        target: &Target,
        query: impl Into<DownloadQuery>,
    ) -> Result<DownloadSession> {
        DownloadSession::create(&self.transport, target, &query.into()).await
    }

    /// Returns a handle to an existing download session, and renews its lease.
    ///
    /// # Errors
    ///
    /// `NotFound` if the server has no such session.
    pub async fn attach_download(&self, id: SessionId) -> Result<DownloadSession> {
        DownloadSession::attach(&self.transport, id).await
    }

    /// Like [`DownloadSession::close`], without a handle, so it also ends a session whose lease is
    /// damaged. An unknown `id` is not an error.
    ///
    /// # Errors
    ///
    /// `Denied` if the lease is damaged and the caller lacks `admin:*.*`.
    pub async fn close_download(&self, id: SessionId) -> Result<()> {
        DownloadSession::close_by_id(&self.transport, id).await
    }

    /// Returns a handle to the download session in a reply, such as a `SELECT`'s. It makes no call.
    ///
    /// # Errors
    ///
    /// `Invalid` if `status` is malformed.
    pub fn attach_download_from_status(&self, status: v1::Download) -> Result<DownloadSession> {
        DownloadSession::from_status(&self.transport, status)
    }
}
