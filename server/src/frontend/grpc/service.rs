//! Maps each `tunnel.v1` method to a service operation.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use tonic::{Request, Streaming};
use tunnel_proto::v1::tunnel_server::Tunnel;
use tunnel_proto::{decode_target, status_to_error, v1};
use tunnel_table::OptimizeMode;
use tunnel_table::channels::ChannelName;
use tunnel_table::load_records::LoadName;

use super::requests::{decode_block_header, is_local_read};
use super::responses::{encode_upload_without_schema, encode_version};
use super::small_uploads::decode_ticket;
use super::streams::serve_stream;
use crate::frontend::dispatch::{CallDispatcher, ResponseStream, RpcResult, into_response_stream};
use crate::frontend::message_reader::read_detached_messages;
use crate::frontend::request_stream::receive_message;
use crate::service::ddl::DdlService;
use crate::service::download::DownloadService;
use crate::service::maintenance::MaintenanceService;
use crate::service::migration::MigrationService;
use crate::service::registry::Services;
use crate::service::small_upload::SmallUploadService;
use crate::service::token::TokenService;
use crate::service::upload::{BlockMessage, UploadService};

/// Implements the `tunnel.v1.Tunnel` gRPC service.
pub(in crate::frontend) struct GrpcFrontend {
    services: Services,
    dispatcher: CallDispatcher,
    idle_timeout: Duration,
}

impl GrpcFrontend {
    pub(in crate::frontend) fn new(
        services: &Services,
        dispatcher: CallDispatcher,
        idle_timeout: Duration,
    ) -> Self {
        Self {
            services: services.clone(),
            dispatcher,
            idle_timeout,
        }
    }
}

#[tonic::async_trait]
impl Tunnel for GrpcFrontend {
    type ReadRangeStream = ResponseStream<v1::ReadRangeResponse>;
    type WriteStreamStream = ResponseStream<v1::WriteStreamResponse>;
    type SqlStream = ResponseStream<v1::SqlResult>;
    type CheckStream = ResponseStream<v1::Checked>;
    type MoveTableStream = ResponseStream<v1::Move>;

    async fn create_upload(
        &self,
        request: Request<v1::CreateUploadRequest>,
    ) -> RpcResult<v1::Upload> {
        let handler =
            async |uploads: Arc<UploadService>, caller, request: v1::CreateUploadRequest| {
                let upload = uploads.create_upload(&caller, request.try_into()?).await?;
                Ok(upload.into())
            };
        self.dispatcher
            .dispatch("CreateUpload", &self.services.uploads, request, handler)
            .await
    }

    async fn get_upload(&self, request: Request<v1::SessionRequest>) -> RpcResult<v1::Upload> {
        let handler = async |uploads: Arc<UploadService>, caller, request: v1::SessionRequest| {
            let upload = uploads
                .get_upload(&caller, request.session.parse()?)
                .await?;
            Ok(upload.into())
        };
        self.dispatcher
            .dispatch("GetUpload", &self.services.uploads, request, handler)
            .await
    }

    async fn list_uploads(
        &self,
        request: Request<v1::ListUploadsRequest>,
    ) -> RpcResult<v1::Uploads> {
        let handler = async |uploads: Arc<UploadService>, caller, _| {
            let sessions = uploads.list_uploads(&caller).await?;
            Ok(v1::Uploads {
                uploads: sessions
                    .into_iter()
                    .map(encode_upload_without_schema)
                    .collect(),
            })
        };
        self.dispatcher
            .dispatch("ListUploads", &self.services.uploads, request, handler)
            .await
    }

    async fn write_block(
        &self,
        request: Request<Streaming<v1::WriteBlockRequest>>,
    ) -> RpcResult<v1::Block> {
        let idle_timeout = self.idle_timeout;
        let handler =
            async move |uploads: Arc<UploadService>,
                        caller,
                        mut messages: Streaming<v1::WriteBlockRequest>| {
                let header =
                    decode_block_header(receive_message(&mut messages, idle_timeout).await?)?;
                let messages = messages.map(|message| {
                    message
                        .map_err(status_to_error)?
                        .try_into()
                        .map(BlockMessage::Native)
                });
                let receipt = uploads.write_block(&caller, header, messages).await?;
                Ok(receipt.into())
            };
        self.dispatcher
            .dispatch("WriteBlock", &self.services.uploads, request, handler)
            .await
    }

    async fn finish_shard(&self, request: Request<v1::FinishShardRequest>) -> RpcResult<v1::Done> {
        let handler =
            async |uploads: Arc<UploadService>, caller, request: v1::FinishShardRequest| {
                uploads.finish_shard(&caller, request.try_into()?).await?;
                Ok(v1::Done {})
            };
        self.dispatcher
            .dispatch("FinishShard", &self.services.uploads, request, handler)
            .await
    }

    async fn stage_loaded_files(
        &self,
        request: Request<v1::StageLoadedFilesRequest>,
    ) -> RpcResult<v1::StageLoadedFilesResponse> {
        let handler =
            async |uploads: Arc<UploadService>, caller, request: v1::StageLoadedFilesRequest| {
                let id = request.session.parse()?;
                let page_id = uploads
                    .stage_loaded_files(&caller, id, request.files, request.crc32)
                    .await?;
                Ok(v1::StageLoadedFilesResponse { page_id })
            };
        self.dispatcher
            .dispatch("StageLoadedFiles", &self.services.uploads, request, handler)
            .await
    }

    async fn commit(&self, request: Request<v1::CommitRequest>) -> RpcResult<v1::Committed> {
        let handler = async |uploads: Arc<UploadService>, caller, request: v1::CommitRequest| {
            let summary = uploads.commit_upload(&caller, request.try_into()?).await?;
            Ok(summary.into())
        };
        self.dispatcher
            .dispatch("Commit", &self.services.uploads, request, handler)
            .await
    }

    async fn abort(&self, request: Request<v1::SessionRequest>) -> RpcResult<v1::Done> {
        let handler = async |uploads: Arc<UploadService>, caller, request: v1::SessionRequest| {
            uploads
                .abort_upload(&caller, request.session.parse()?)
                .await?;
            Ok(v1::Done {})
        };
        self.dispatcher
            .dispatch("Abort", &self.services.uploads, request, handler)
            .await
    }

    async fn write_stream(
        &self,
        request: Request<Streaming<v1::WriteStreamRequest>>,
    ) -> RpcResult<Self::WriteStreamStream> {
        let idle_timeout = self.idle_timeout;
        let messages = read_detached_messages(request.extensions());
        let handler = |streams, caller, _| serve_stream(streams, caller, messages, idle_timeout);
        self.dispatcher
            .dispatch("WriteStream", &self.services.streams, request, handler)
            .await
    }

    async fn prepare_small_upload(
        &self,
        request: Request<v1::PrepareSmallUploadRequest>,
    ) -> RpcResult<v1::PreparedSmallUpload> {
        let handler = async |uploads: Arc<SmallUploadService>,
                             caller,
                             request: v1::PrepareSmallUploadRequest| {
            let target = decode_target(request.target)?;
            let upload = uploads.prepare_upload(&caller, target, request.label);
            Ok(upload.await?.map_or_default(Into::into))
        };
        let service = &self.services.small_uploads;
        self.dispatcher
            .dispatch("PrepareSmallUpload", service, request, handler)
            .await
    }

    async fn commit_small_upload(
        &self,
        request: Request<v1::CommitSmallUploadRequest>,
    ) -> RpcResult<v1::Committed> {
        let handler = async |uploads: Arc<SmallUploadService>,
                             caller,
                             request: v1::CommitSmallUploadRequest| {
            let summary = uploads.commit_upload(&caller, request.try_into()?).await?;
            Ok(summary.into())
        };
        let service = &self.services.small_uploads;
        self.dispatcher
            .dispatch("CommitSmallUpload", service, request, handler)
            .await
    }

    async fn resolve_small_upload(
        &self,
        request: Request<v1::ResolveSmallUploadRequest>,
    ) -> RpcResult<v1::ResolvedSmallUpload> {
        let handler = async |uploads: Arc<SmallUploadService>,
                             caller,
                             request: v1::ResolveSmallUploadRequest| {
            let ticket = decode_ticket(request.ticket)?;
            let name = decode_target(request.target)?.table;
            let version = uploads
                .resolve_upload(&caller, ticket, &name, request.abort)
                .await?;
            Ok(v1::ResolvedSmallUpload { version })
        };
        let service = &self.services.small_uploads;
        self.dispatcher
            .dispatch("ResolveSmallUpload", service, request, handler)
            .await
    }

    async fn create_download(
        &self,
        request: Request<v1::CreateDownloadRequest>,
    ) -> RpcResult<v1::Download> {
        let handler =
            async |downloads: Arc<DownloadService>, caller, request: v1::CreateDownloadRequest| {
                let as_of = request.as_of;
                let info = downloads
                    .create_download(&caller, request.try_into()?)
                    .await?;
                Ok(v1::Download {
                    as_of,
                    ..info.into()
                })
            };
        self.dispatcher
            .dispatch("CreateDownload", &self.services.downloads, request, handler)
            .await
    }

    async fn get_download(&self, request: Request<v1::SessionRequest>) -> RpcResult<v1::Download> {
        let handler =
            async |downloads: Arc<DownloadService>, caller, request: v1::SessionRequest| {
                let download = downloads
                    .get_download(&caller, request.session.parse()?)
                    .await?;
                Ok(download.into())
            };
        self.dispatcher
            .dispatch("GetDownload", &self.services.downloads, request, handler)
            .await
    }

    async fn list_downloads(
        &self,
        request: Request<v1::ListDownloadsRequest>,
    ) -> RpcResult<v1::ListDownloadsResponse> {
        let handler = async |downloads: Arc<DownloadService>, caller, _| {
            let sessions = downloads.list_downloads(&caller).await?;
            Ok(v1::ListDownloadsResponse {
                downloads: sessions.into_iter().map(Into::into).collect(),
            })
        };
        self.dispatcher
            .dispatch("ListDownloads", &self.services.downloads, request, handler)
            .await
    }

    async fn read_range(
        &self,
        request: Request<v1::ReadRangeRequest>,
    ) -> RpcResult<Self::ReadRangeStream> {
        let is_client_local = is_local_read(&request);
        let handler =
            async move |downloads: Arc<DownloadService>, caller, request: v1::ReadRangeRequest| {
                let messages = downloads
                    .read_range(caller, request.try_into()?, is_client_local)
                    .await?;
                Ok(into_response_stream(messages))
            };
        self.dispatcher
            .dispatch("ReadRange", &self.services.downloads, request, handler)
            .await
    }

    async fn close_download(&self, request: Request<v1::SessionRequest>) -> RpcResult<v1::Done> {
        let handler =
            async |downloads: Arc<DownloadService>, caller, request: v1::SessionRequest| {
                downloads
                    .close_download(&caller, request.session.parse()?)
                    .await?;
                Ok(v1::Done {})
            };
        self.dispatcher
            .dispatch("CloseDownload", &self.services.downloads, request, handler)
            .await
    }

    async fn sql(&self, request: Request<v1::SqlRequest>) -> RpcResult<Self::SqlStream> {
        let handler = async |ddl: Arc<DdlService>, caller, request: v1::SqlRequest| {
            let results = ddl
                .execute_sql(&caller, &request.statements, &request.project)
                .await?;
            Ok(into_response_stream(stream::iter(results)))
        };
        self.dispatcher
            .dispatch("Sql", &self.services.ddl, request, handler)
            .await
    }

    async fn attach(&self, request: Request<v1::AttachRequest>) -> RpcResult<v1::Attached> {
        let handler = async |ddl: Arc<DdlService>, caller, request: v1::AttachRequest| {
            let name = decode_target(request.target)?.into_table_name()?;
            let table = ddl.attach_table(&caller, &name, &request.location).await?;
            Ok(v1::Attached {
                location: table.log.url(),
                version: table.snapshot.version(),
            })
        };
        self.dispatcher
            .dispatch("Attach", &self.services.ddl, request, handler)
            .await
    }

    async fn describe(&self, request: Request<v1::TableRequest>) -> RpcResult<v1::Description> {
        let handler =
            async |maintenance: Arc<MaintenanceService>, caller, request: v1::TableRequest| {
                let description = maintenance
                    .describe_table(&caller, decode_target(request.target)?)
                    .await?;
                Ok(description.into())
            };
        self.dispatcher
            .dispatch("Describe", &self.services.maintenance, request, handler)
            .await
    }

    async fn history(&self, request: Request<v1::HistoryRequest>) -> RpcResult<v1::Versions> {
        let handler =
            async |maintenance: Arc<MaintenanceService>, caller, request: v1::HistoryRequest| {
                let versions = maintenance
                    .list_history(
                        &caller,
                        &decode_target(request.target)?.table,
                        request.limit,
                    )
                    .await?;
                Ok(v1::Versions {
                    versions: versions.into_iter().map(encode_version).collect(),
                })
            };
        self.dispatcher
            .dispatch("History", &self.services.maintenance, request, handler)
            .await
    }

    async fn restore(&self, request: Request<v1::RestoreRequest>) -> RpcResult<v1::Restored> {
        let handler =
            async |maintenance: Arc<MaintenanceService>, caller, request: v1::RestoreRequest| {
                let result = maintenance
                    .restore_table(&caller, decode_target(request.target)?, request.version)
                    .await?;
                Ok(v1::Restored {
                    version: result.version,
                    rows: result.row_count,
                })
            };
        self.dispatcher
            .dispatch("Restore", &self.services.maintenance, request, handler)
            .await
    }

    async fn list_channels(&self, request: Request<v1::TableRequest>) -> RpcResult<v1::Channels> {
        let handler =
            async |maintenance: Arc<MaintenanceService>, caller, request: v1::TableRequest| {
                let name = decode_target(request.target)?.into_table_name()?;
                let channels = maintenance.list_channels(&caller, &name).await?;
                let channels = channels.into_iter().map(|(name, state)| v1::Channel {
                    name: name.as_str().into(),
                    offset: state.offset,
                    epoch: state.epoch,
                    position: state.position,
                });
                Ok(v1::Channels {
                    channels: channels.collect(),
                })
            };
        self.dispatcher
            .dispatch("ListChannels", &self.services.maintenance, request, handler)
            .await
    }

    async fn drop_channel(
        &self,
        request: Request<v1::DropChannelRequest>,
    ) -> RpcResult<v1::ChannelDropped> {
        let handler = async |maintenance: Arc<MaintenanceService>,
                             caller,
                             request: v1::DropChannelRequest| {
            let name = decode_target(request.target)?.into_table_name()?;
            let channel = ChannelName::parse(&request.channel)?;
            let version = maintenance.drop_channel(&caller, &name, &channel).await?;
            Ok(v1::ChannelDropped { version })
        };
        self.dispatcher
            .dispatch("DropChannel", &self.services.maintenance, request, handler)
            .await
    }

    async fn get_load_record(
        &self,
        request: Request<v1::LoadRecordRequest>,
    ) -> RpcResult<v1::LoadRecord> {
        let handler =
            async |maintenance: Arc<MaintenanceService>, caller, request: v1::LoadRecordRequest| {
                let table_name = decode_target(request.target)?.into_table_name()?;
                let name = LoadName::parse(&request.name)?;
                let record = maintenance
                    .get_load_record(&caller, &table_name, name)
                    .await?;
                Ok(record.into())
            };
        self.dispatcher
            .dispatch(
                "GetLoadRecord",
                &self.services.maintenance,
                request,
                handler,
            )
            .await
    }

    async fn list_load_records(
        &self,
        request: Request<v1::TableRequest>,
    ) -> RpcResult<v1::ListLoadRecordsResponse> {
        let handler =
            async |maintenance: Arc<MaintenanceService>, caller, request: v1::TableRequest| {
                let table_name = decode_target(request.target)?.into_table_name()?;
                let records = maintenance.list_load_records(&caller, &table_name).await?;
                Ok(v1::ListLoadRecordsResponse {
                    records: records.into_iter().map(Into::into).collect(),
                })
            };
        self.dispatcher
            .dispatch(
                "ListLoadRecords",
                &self.services.maintenance,
                request,
                handler,
            )
            .await
    }

    async fn read_loaded_files(
        &self,
        request: Request<v1::ReadLoadedFilesRequest>,
    ) -> RpcResult<v1::ReadLoadedFilesResponse> {
        let handler = async |maintenance: Arc<MaintenanceService>,
                             caller,
                             request: v1::ReadLoadedFilesRequest| {
            let request = request.try_into()?;
            let files = maintenance.read_loaded_files(&caller, &request).await?;
            let crc32 = crc32fast::hash(&files);
            Ok(v1::ReadLoadedFilesResponse { files, crc32 })
        };
        self.dispatcher
            .dispatch(
                "ReadLoadedFiles",
                &self.services.maintenance,
                request,
                handler,
            )
            .await
    }

    async fn forget_load_record(
        &self,
        request: Request<v1::LoadRecordRequest>,
    ) -> RpcResult<v1::ForgetLoadRecordResponse> {
        let handler =
            async |maintenance: Arc<MaintenanceService>, caller, request: v1::LoadRecordRequest| {
                let table_name = decode_target(request.target)?.into_table_name()?;
                let name = LoadName::parse(&request.name)?;
                let version = maintenance
                    .forget_load_record(&caller, &table_name, &name)
                    .await?;
                Ok(v1::ForgetLoadRecordResponse { version })
            };
        self.dispatcher
            .dispatch(
                "ForgetLoadRecord",
                &self.services.maintenance,
                request,
                handler,
            )
            .await
    }

    async fn optimize(&self, request: Request<v1::OptimizeRequest>) -> RpcResult<v1::Optimized> {
        let handler =
            async |maintenance: Arc<MaintenanceService>, caller, request: v1::OptimizeRequest| {
                let mode = if request.purge {
                    OptimizeMode::Purge
                } else {
                    OptimizeMode::Compact
                };
                let result = maintenance
                    .optimize_table(&caller, decode_target(request.target)?, mode)
                    .await?;
                Ok(v1::Optimized {
                    version: result.version,
                    removed_files: result.removed_file_count,
                    added_files: result.added_file_count,
                    purged_rows: result.purged_row_count,
                    skipped_files: result.skipped_file_count,
                })
            };
        self.dispatcher
            .dispatch("Optimize", &self.services.maintenance, request, handler)
            .await
    }

    async fn vacuum(&self, request: Request<v1::VacuumRequest>) -> RpcResult<v1::Vacuumed> {
        let handler =
            async |maintenance: Arc<MaintenanceService>, caller, request: v1::VacuumRequest| {
                let retain_log_seconds = request.retain_log_seconds;
                let reports = maintenance
                    .vacuum_tables(&caller, request.try_into()?)
                    .await?;
                Ok(v1::Vacuumed {
                    retain_log_seconds,
                    tables: reports.into_iter().map(Into::into).collect(),
                })
            };
        self.dispatcher
            .dispatch("Vacuum", &self.services.maintenance, request, handler)
            .await
    }

    async fn check(&self, request: Request<v1::CheckRequest>) -> RpcResult<Self::CheckStream> {
        let handler =
            async |maintenance: Arc<MaintenanceService>, caller, request: v1::CheckRequest| {
                let reports = maintenance
                    .check_tables(caller, request.try_into()?)
                    .await?;
                Ok(into_response_stream(reports))
            };
        self.dispatcher
            .dispatch("Check", &self.services.maintenance, request, handler)
            .await
    }

    async fn move_table(
        &self,
        request: Request<v1::MoveTableRequest>,
    ) -> RpcResult<Self::MoveTableStream> {
        let handler =
            async |migration: Arc<MigrationService>, caller, request: v1::MoveTableRequest| {
                let statuses = migration.move_table(caller, request.try_into()?).await?;
                Ok(into_response_stream(statuses))
            };
        self.dispatcher
            .dispatch("MoveTable", &self.services.migration, request, handler)
            .await
    }

    async fn get_move(&self, request: Request<v1::TableRequest>) -> RpcResult<v1::Move> {
        let handler =
            async |migration: Arc<MigrationService>, caller, request: v1::TableRequest| {
                let status = migration
                    .get_move_status(&caller, decode_target(request.target)?)
                    .await?;
                Ok(status.into())
            };
        self.dispatcher
            .dispatch("GetMove", &self.services.migration, request, handler)
            .await
    }

    async fn cancel_move(&self, request: Request<v1::TableRequest>) -> RpcResult<v1::Move> {
        let handler =
            async |migration: Arc<MigrationService>, caller, request: v1::TableRequest| {
                let status = migration
                    .cancel_move(&caller, decode_target(request.target)?)
                    .await?;
                Ok(status.into())
            };
        self.dispatcher
            .dispatch("CancelMove", &self.services.migration, request, handler)
            .await
    }

    async fn create_token(&self, request: Request<v1::CreateTokenRequest>) -> RpcResult<v1::Token> {
        let handler = async |tokens: Arc<TokenService>, caller, request: v1::CreateTokenRequest| {
            let token = tokens.create_token(&caller, request.into()).await?;
            Ok(token.into())
        };
        self.dispatcher
            .dispatch("CreateToken", &self.services.tokens, request, handler)
            .await
    }

    async fn list_tokens(&self, request: Request<v1::ListTokensRequest>) -> RpcResult<v1::Tokens> {
        let handler = async |tokens: Arc<TokenService>, caller, _| {
            let records = tokens.list_tokens(&caller).await?;
            Ok(v1::Tokens {
                tokens: records.into_iter().map(Into::into).collect(),
            })
        };
        self.dispatcher
            .dispatch("ListTokens", &self.services.tokens, request, handler)
            .await
    }

    async fn revoke_token(&self, request: Request<v1::RevokeTokenRequest>) -> RpcResult<v1::Done> {
        let handler = async |tokens: Arc<TokenService>, caller, request: v1::RevokeTokenRequest| {
            tokens.revoke_token(&caller, &request.name).await?;
            Ok(v1::Done {})
        };
        self.dispatcher
            .dispatch("RevokeToken", &self.services.tokens, request, handler)
            .await
    }
}
