//! Maps each Flight method to its handler.

use std::sync::Arc;
use std::time::Duration;

use arrow_flight::flight_service_server::FlightService;
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightInfo,
    HandshakeRequest, HandshakeResponse, PollInfo, PutResult, SchemaResult, Ticket,
};
use futures::{StreamExt, stream};
use tonic::{Request, Streaming};
use tunnel_proto::error_to_status;
use tunnel_types::error;

use super::action::{ActionHandler, list_action_types};
use super::command::parse_descriptor;
use super::get::ReadHandler;
use super::put::PutHandler;
use crate::frontend::dispatch::{CallDispatcher, ResponseStream, RpcResult, into_response_stream};
use crate::service::registry::Services;

/// Implements the Arrow Flight gRPC service.
pub(in crate::frontend) struct FlightFrontend {
    dispatcher: CallDispatcher,
    reads: Arc<ReadHandler>,
    puts: Arc<PutHandler>,
    actions: Arc<ActionHandler>,
}

impl FlightFrontend {
    pub(in crate::frontend) fn new(
        services: &Services,
        dispatcher: CallDispatcher,
        idle_timeout: Duration,
    ) -> Self {
        Self {
            reads: Arc::new(ReadHandler {
                downloads: services.downloads.clone(),
                maintenance: services.maintenance.clone(),
                background_tasks: dispatcher.background_tasks.clone(),
            }),
            puts: Arc::new(PutHandler {
                uploads: services.uploads.clone(),
                idle_timeout,
            }),
            actions: Arc::new(ActionHandler {
                uploads: services.uploads.clone(),
                downloads: services.downloads.clone(),
            }),
            dispatcher,
        }
    }
}

#[tonic::async_trait]
impl FlightService for FlightFrontend {
    type HandshakeStream = ResponseStream<HandshakeResponse>;
    type ListFlightsStream = ResponseStream<FlightInfo>;
    type DoGetStream = ResponseStream<FlightData>;
    type DoPutStream = ResponseStream<PutResult>;
    type DoExchangeStream = ResponseStream<FlightData>;
    type DoActionStream = ResponseStream<arrow_flight::Result>;
    type ListActionsStream = ResponseStream<ActionType>;

    async fn list_flights(&self, request: Request<Criteria>) -> RpcResult<Self::ListFlightsStream> {
        let handler = async |reads: Arc<ReadHandler>, caller, criteria: Criteria| {
            let project = String::from_utf8_lossy(&criteria.expression).to_lowercase();
            Ok(stream_messages(reads.list_tables(&caller, &project).await?))
        };
        self.dispatcher
            .dispatch("Flight.ListFlights", &self.reads, request, handler)
            .await
    }

    async fn get_flight_info(&self, request: Request<FlightDescriptor>) -> RpcResult<FlightInfo> {
        let handler = async |reads: Arc<ReadHandler>, caller, descriptor| {
            reads.plan_endpoints(&caller, descriptor).await
        };
        self.dispatcher
            .dispatch("Flight.GetFlightInfo", &self.reads, request, handler)
            .await
    }

    async fn get_schema(&self, request: Request<FlightDescriptor>) -> RpcResult<SchemaResult> {
        let handler = async |reads: Arc<ReadHandler>, caller, descriptor| {
            let info = reads
                .describe_table(&caller, &parse_descriptor(&descriptor)?)
                .await?;
            Ok(SchemaResult {
                schema: info.schema,
            })
        };
        self.dispatcher
            .dispatch("Flight.GetSchema", &self.reads, request, handler)
            .await
    }

    async fn do_get(&self, request: Request<Ticket>) -> RpcResult<Self::DoGetStream> {
        let handler =
            async |reads: Arc<ReadHandler>, caller, ticket| reads.stream_rows(caller, ticket).await;
        self.dispatcher
            .dispatch("Flight.DoGet", &self.reads, request, handler)
            .await
    }

    async fn do_put(
        &self,
        request: Request<Streaming<FlightData>>,
    ) -> RpcResult<Self::DoPutStream> {
        let handler = async |puts: Arc<PutHandler>, caller, mut messages| {
            let reply = puts.write_stream(&caller, &mut messages).await?;
            let result = PutResult {
                app_metadata: reply.to_string().into(),
            };
            // The result is sent first, because a client may wait for it before closing its stream.
            let trailing_error =
                stream::once(async move { puts.check_stream_end(&mut messages).await })
                    .filter_map(async |result| result.err().map(Err));
            Ok(into_response_stream(
                stream::iter([Ok(result)]).chain(trailing_error),
            ))
        };
        self.dispatcher
            .dispatch("Flight.DoPut", &self.puts, request, handler)
            .await
    }

    async fn do_action(&self, request: Request<Action>) -> RpcResult<Self::DoActionStream> {
        let handler = async |actions: Arc<ActionHandler>, caller, action| {
            let reply = actions.run_action(&caller, action).await?;
            Ok(stream_messages(vec![arrow_flight::Result::new(
                reply.to_string(),
            )]))
        };
        self.dispatcher
            .dispatch("Flight.DoAction", &self.actions, request, handler)
            .await
    }

    async fn list_actions(&self, request: Request<Empty>) -> RpcResult<Self::ListActionsStream> {
        let handler = async |_, _, _| Ok(stream_messages(list_action_types()));
        self.dispatcher
            .dispatch("Flight.ListActions", &self.actions, request, handler)
            .await
    }

    async fn handshake(
        &self,
        _: Request<Streaming<HandshakeRequest>>,
    ) -> RpcResult<Self::HandshakeStream> {
        reject_method(
            "Handshake",
            "send the header \"authorization: Bearer TOKEN\" with each call",
        )
    }

    async fn poll_flight_info(&self, _: Request<FlightDescriptor>) -> RpcResult<PollInfo> {
        reject_method("PollFlightInfo", "call GetFlightInfo")
    }

    async fn do_exchange(
        &self,
        _: Request<Streaming<FlightData>>,
    ) -> RpcResult<Self::DoExchangeStream> {
        reject_method("DoExchange", "call DoPut or DoGet")
    }
}

fn stream_messages<T: Send + 'static>(messages: Vec<T>) -> ResponseStream<T> {
    stream::iter(messages).map(Ok).boxed()
}

fn reject_method<T>(method: &str, hint: &str) -> RpcResult<T> {
    Err(error_to_status(error!(
        Unsupported,
        "Tunnel does not support {method}; {hint}"
    )))
}
