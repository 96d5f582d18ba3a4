//! Tests of the rules that involve a store and a clock, through the services and without a front
//! end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use arrow_array::{Int32Array, RecordBatch};
use futures::stream;
use tempfile::TempDir;
use tunnel_store::DiskStore;
use tunnel_table::{Environment, SystemEnvironment};
use tunnel_types::{
    BlockId, Column, ErrorKind, Result, Schema, SessionId, Target, Type, WriteMode, to_arrow_schema,
};

use crate::auth::Caller;
use crate::config::Config;
use crate::server::Server;
use crate::service::download::DownloadInfo;
use crate::service::token::CreateTokenRequest;
use crate::service::upload::{
    BlockHeader, BlockInfo, BlockMessage, CommitRequest, CommitSummary, CreateUploadRequest,
    DeferredBatch, Outcome,
};

const HOUR_MILLIS: i64 = 3_600_000;

/// The system's environment, with a clock that a test can advance.
#[derive(Default)]
struct AdjustableClock {
    offset_millis: AtomicI64,
}

impl Environment for AdjustableClock {
    fn now_millis(&self) -> i64 {
        SystemEnvironment.now_millis() + self.offset_millis.load(Relaxed)
    }

    fn generate_random(&self) -> u128 {
        SystemEnvironment.generate_random()
    }

    fn generate_session_id(&self) -> SessionId {
        SystemEnvironment.generate_session_id()
    }
}

/// A replica on a temporary directory, whose uploads go to the table `t (n INT)`.
struct Fixture {
    server: Server,
    clock: Arc<AdjustableClock>,
    admin: Caller,
    _directory: TempDir,
}

impl Fixture {
    async fn new(config: Config) -> Self {
        let directory = TempDir::new().unwrap();
        let store = Arc::new(DiskStore::new(directory.path()).unwrap());
        let clock = Arc::new(AdjustableClock::default());
        let server = Server::with_stores(config, store, BTreeMap::new(), clock.clone())
            .await
            .unwrap();
        Self {
            server,
            clock,
            admin: Caller::superuser("test"),
            _directory: directory,
        }
    }

    fn advance_clock(&self, hours: i64) {
        self.clock
            .offset_millis
            .fetch_add(hours * HOUR_MILLIS, Relaxed);
    }

    async fn create_upload(&self, label: Option<&str>) -> Result<SessionId> {
        let request = CreateUploadRequest {
            target: "t".parse().unwrap(),
            mode: WriteMode::Append,
            label: label.map(Into::into),
            new_table_schema: Some(build_schema()),
            new_table_store: None,
            existing_partitions_only: false,
            schema_mode: Default::default(),
            input_schema: None,
            upsert: None,
        };
        Ok(self
            .server
            .services
            .uploads
            .create_upload(&self.admin, request)
            .await?
            .session
            .id)
    }

    /// Writes `values` as block 0.
    async fn write_block(
        &self,
        session_id: SessionId,
        values: &[i32],
        is_replacement: bool,
    ) -> Result<BlockInfo> {
        let bytes: Vec<_> = values
            .iter()
            .flat_map(|value| value.to_le_bytes())
            .collect();
        let array = Arc::new(Int32Array::from(values.to_vec()));
        let batch = DeferredBatch {
            row_count: values.len() as u64,
            crc: crc32fast::hash(&bytes),
            encoded_bytes: bytes.len(),
            estimated_decoded_bytes: bytes.len(),
            decode: Box::new(|| {
                Ok(RecordBatch::try_new(
                    to_arrow_schema(&build_schema().columns),
                    vec![array],
                )?)
            }),
        };
        let header = BlockHeader {
            session_id,
            block_id: BlockId(0),
            is_replacement,
            source: String::new(),
        };
        let messages = stream::iter([Ok(BlockMessage::Deferred(batch)), Ok(BlockMessage::End)]);
        self.server
            .services
            .uploads
            .write_block(&self.admin, header, messages)
            .await
    }

    async fn commit_blocks(
        &self,
        session_id: SessionId,
        block_ids: &[u32],
    ) -> Result<CommitSummary> {
        let block_ids = block_ids.iter().copied().map(BlockId).collect();
        let request = CommitRequest {
            block_ids,
            ..CommitRequest::new(session_id)
        };
        self.server
            .services
            .uploads
            .commit_upload(&self.admin, request)
            .await
    }

    async fn upload_values(&self, label: Option<&str>, values: &[i32]) -> Result<CommitSummary> {
        let id = self.create_upload(label).await?;
        self.write_block(id, values, false).await?;
        self.commit_blocks(id, &[0]).await
    }

    async fn get_outcome(&self, id: SessionId) -> Result<Option<Outcome>> {
        Ok(self
            .server
            .services
            .uploads
            .get_upload(&self.admin, id)
            .await?
            .outcome)
    }

    async fn create_download(&self, caller: &Caller) -> Result<DownloadInfo> {
        let downloads = &self.server.services.downloads;
        downloads
            .create_download(caller, "t".parse::<Target>().unwrap().into())
            .await
    }

    /// Creates the token `ann`, which lasts for two hours, and returns its secret.
    async fn create_token(&self, grant: &str) -> Result<String> {
        let request = CreateTokenRequest {
            name: "ann".into(),
            grants: vec![grant.into()],
            lifetime_seconds: Some(7200),
            has_access_key: false,
        };
        Ok(self
            .server
            .services
            .tokens
            .create_token(&self.admin, request)
            .await?
            .secret)
    }
}

fn build_schema() -> Schema {
    Schema {
        columns: vec![Column::new("n", Type::Int)],
        partition_columns: Vec::new(),
        comment: String::new(),
    }
}

#[track_caller]
fn assert_error_kind<T>(result: Result<T>, expected: ErrorKind) {
    let error = result.err().expect("the call should fail");
    assert_eq!(error.kind(), expected, "{error}");
}

#[tokio::test]
async fn incomplete_commit_leaves_the_session_open_and_a_repeat_returns_the_same_result() {
    let fixture = Fixture::new(Config::default()).await;
    let id = fixture.create_upload(None).await.unwrap();
    fixture.write_block(id, &[1, 2], false).await.unwrap();
    assert_error_kind(
        fixture.commit_blocks(id, &[0, 1]).await,
        ErrorKind::Incomplete,
    );
    assert_error_kind(fixture.commit_blocks(id, &[]).await, ErrorKind::Incomplete);
    assert_eq!(fixture.get_outcome(id).await.unwrap(), None);

    let summary = fixture.commit_blocks(id, &[0]).await.unwrap();
    assert_eq!(summary.row_count, 2);
    assert_eq!(fixture.commit_blocks(id, &[0]).await.unwrap(), summary);
    assert_error_kind(fixture.commit_blocks(id, &[0, 1]).await, ErrorKind::Closed);
    assert_error_kind(
        fixture
            .server
            .services
            .uploads
            .abort_upload(&fixture.admin, id)
            .await,
        ErrorKind::Closed,
    );
}

#[tokio::test]
async fn rewritten_block_must_have_the_same_rows_unless_it_is_a_replacement() {
    let fixture = Fixture::new(Config::default()).await;
    let id = fixture.create_upload(None).await.unwrap();
    fixture.write_block(id, &[1, 2], false).await.unwrap();
    // Another order gives another CRC, so the files are read back and compared by digest.
    assert_eq!(
        fixture
            .write_block(id, &[2, 1], false)
            .await
            .unwrap()
            .attempt_number,
        2
    );
    assert_error_kind(
        fixture.write_block(id, &[1, 3], false).await,
        ErrorKind::Conflict,
    );
    let receipt = fixture.write_block(id, &[7, 8, 9], true).await.unwrap();
    assert_eq!(fixture.commit_blocks(id, &[0]).await.unwrap().row_count, 3);

    assert_eq!(
        fixture.write_block(id, &[7, 8, 9], false).await.unwrap(),
        receipt
    );
    assert_error_kind(
        fixture.write_block(id, &[1, 2], false).await,
        ErrorKind::Closed,
    );
}

#[tokio::test]
async fn label_deduplicates_equal_rows_and_rejects_different_rows() {
    let fixture = Fixture::new(Config::default()).await;
    let first = fixture.upload_values(Some("job"), &[1, 2]).await.unwrap();
    fixture.upload_values(None, &[3]).await.unwrap();
    let repeat = fixture.upload_values(Some("job"), &[2, 1]).await.unwrap();
    assert!(repeat.is_duplicate && !first.is_duplicate);
    assert_eq!(repeat.version, first.version);
    assert_error_kind(
        fixture.upload_values(Some("job"), &[1, 4]).await,
        ErrorKind::Conflict,
    );
    assert_eq!(
        fixture
            .create_download(&fixture.admin)
            .await
            .unwrap()
            .row_count,
        3
    );
}

#[tokio::test]
async fn unused_upload_expires_after_a_day_and_is_deleted_after_a_week() {
    let fixture = Fixture::new(Config::default()).await;
    let id = fixture.create_upload(None).await.unwrap();
    fixture.advance_clock(23);
    assert_eq!(fixture.get_outcome(id).await.unwrap(), None);
    fixture.advance_clock(2);
    assert_error_kind(
        fixture.write_block(id, &[1], false).await,
        ErrorKind::Closed,
    );

    let sweeper = &fixture.server.services.uploads.sweeper;
    assert!(sweeper.sweep_sessions().await.unwrap().is_empty());
    assert_eq!(
        fixture.get_outcome(id).await.unwrap(),
        Some(Outcome::Expired)
    );
    fixture.advance_clock(7 * 24);
    sweeper.sweep_sessions().await.unwrap();
    assert_error_kind(fixture.get_outcome(id).await, ErrorKind::NotFound);
}

#[tokio::test]
async fn download_expires_unless_it_is_used() {
    let fixture = Fixture::new(Config::default()).await;
    fixture.upload_values(None, &[1]).await.unwrap();
    let used_id = fixture.create_download(&fixture.admin).await.unwrap().id;
    let unused_id = fixture.create_download(&fixture.admin).await.unwrap().id;
    let downloads = &fixture.server.services.downloads;
    for _ in 0..2 {
        fixture.advance_clock(20);
        downloads
            .get_download(&fixture.admin, used_id)
            .await
            .unwrap();
    }
    assert_error_kind(
        downloads.get_download(&fixture.admin, unused_id).await,
        ErrorKind::NotFound,
    );
}

#[tokio::test]
async fn session_quota_is_separate_for_downloads_and_is_freed_by_an_abort() {
    let mut config = Config::default();
    config.limits.open_sessions = 1;
    let fixture = Fixture::new(config).await;
    fixture.upload_values(None, &[1]).await.unwrap();
    let id = fixture.create_upload(None).await.unwrap();
    assert_error_kind(fixture.create_upload(None).await, ErrorKind::Limit);
    fixture.create_download(&fixture.admin).await.unwrap();
    fixture
        .server
        .services
        .uploads
        .abort_upload(&fixture.admin, id)
        .await
        .unwrap();
    fixture.create_upload(None).await.unwrap();
}

#[tokio::test]
async fn first_token_enables_authentication_and_revocation_ends_open_calls() {
    let fixture = Fixture::new(Config::default()).await;
    let authenticator = &fixture.server.authenticator;
    assert_eq!(
        authenticator.authenticate(None).await.unwrap().name,
        "anonymous"
    );

    let secret = fixture.create_token("read:*").await.unwrap();
    assert_error_kind(
        authenticator.authenticate(None).await,
        ErrorKind::Unauthenticated,
    );
    assert_error_kind(
        authenticator.authenticate(Some("tnl_unknown")).await,
        ErrorKind::Unauthenticated,
    );
    let caller = authenticator.authenticate(Some(&secret)).await.unwrap();
    assert_eq!(caller.name, "ann");

    fixture
        .server
        .services
        .tokens
        .revoke_token(&fixture.admin, "ANN")
        .await
        .unwrap();
    assert_error_kind(
        authenticator.revalidate_token(&caller).await,
        ErrorKind::Unauthenticated,
    );
    assert_error_kind(
        authenticator.authenticate(None).await,
        ErrorKind::Unauthenticated,
    );
}

#[tokio::test]
async fn token_name_is_reusable_only_after_the_token_ends() {
    let fixture = Fixture::new(Config::default()).await;
    let secret = fixture.create_token("read:*").await.unwrap();
    assert_error_kind(
        fixture.create_token("read:*").await,
        ErrorKind::AlreadyExists,
    );
    fixture.advance_clock(3);
    assert_error_kind(
        fixture
            .server
            .authenticator
            .authenticate(Some(&secret))
            .await,
        ErrorKind::Unauthenticated,
    );
    fixture.create_token("read:*").await.unwrap();
}

#[tokio::test]
async fn session_id_is_not_a_credential() {
    let fixture = Fixture::new(Config::default()).await;
    fixture.upload_values(None, &[1]).await.unwrap();
    let upload_id = fixture.create_upload(None).await.unwrap();
    let download_id = fixture.create_download(&fixture.admin).await.unwrap().id;
    let secret = fixture.create_token("admin:default.other").await.unwrap();
    let caller = &fixture
        .server
        .authenticator
        .authenticate(Some(&secret))
        .await
        .unwrap();

    let services = &fixture.server.services;
    assert!(
        services
            .uploads
            .list_uploads(caller)
            .await
            .unwrap()
            .is_empty()
    );
    assert_error_kind(
        services.uploads.get_upload(caller, upload_id).await,
        ErrorKind::Denied,
    );
    assert_error_kind(
        services
            .uploads
            .commit_upload(caller, CommitRequest::new(upload_id))
            .await,
        ErrorKind::Denied,
    );
    assert_error_kind(
        services.uploads.abort_upload(caller, upload_id).await,
        ErrorKind::Denied,
    );
    assert_error_kind(fixture.create_download(caller).await, ErrorKind::Denied);
    assert_error_kind(
        services.downloads.get_download(caller, download_id).await,
        ErrorKind::Denied,
    );
    assert_error_kind(
        services.downloads.close_download(caller, download_id).await,
        ErrorKind::Denied,
    );
    assert_error_kind(services.tokens.list_tokens(caller).await, ErrorKind::Denied);
}
