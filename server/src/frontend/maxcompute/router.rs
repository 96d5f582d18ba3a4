//! Authenticates and routes each request, and answers its failure.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use http::header::HOST;
use http::request::Parts;
use http::uri::Authority;
use http::{Extensions, Method, Request};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::json;
use tokio::sync::oneshot;
use tunnel_types::{ErrorKind, Result, TableName, bail, error, quote_text};

use super::context::MaxComputeContext;
use super::error::{ApiError, ApiResult};
use super::header_case::build_header_case_extensions;
use super::parameters::Parameters;
use super::request::ApiRequest;
use super::resource::{Resource, decode_path};
use super::response::{ApiResponse, build_json_response, build_response, set_header};
use super::signature::Signature;
use super::tunnel::{TunnelCall, serve_tunnel_call};
use super::xml::Element;
use super::{instance, metadata, partitions};
use crate::auth::Caller;
use crate::frontend::http::call::HttpCall;
use crate::frontend::http::handler::HttpHandler;
use crate::service::ddl::parser::require_default_schema;

/// What a request asks for.
enum Route {
    Tunnel(TunnelCall),
    GetTunnelEndpoint,
    GetProject(String),
    ListTables(String),
    GetTable(TableName),
    ListPartitions(TableName),
    GetPartition(TableName),
    CreateInstance(String),
    GetInstance(String),
    /// With the error that an authenticated caller gets.
    Rejected(ApiError),
}

impl Route {
    fn classify(head: &Parts, resource: &Resource, parameters: &Parameters) -> Self {
        if let Some(call) = TunnelCall::classify(&head.method, resource, parameters) {
            return Self::Tunnel(call);
        }
        match (&head.method, resource.clone()) {
            (&Method::GET, Resource::TunnelEndpoint) => Self::GetTunnelEndpoint,
            (&Method::GET, Resource::Project(project)) => Self::GetProject(project),
            (&Method::GET, Resource::Tables(project)) => Self::ListTables(project),
            (&Method::GET, Resource::Table(name)) if parameters.contains("partitions") => {
                Self::ListPartitions(name)
            }
            (&Method::GET, Resource::Table(name)) if parameters.contains("partition") => {
                Self::GetPartition(name)
            }
            (&Method::GET, Resource::Table(name)) => Self::GetTable(name),
            (&Method::POST, Resource::Instances(project)) => Self::CreateInstance(project),
            (&Method::GET, Resource::Instance(id)) => Self::GetInstance(id),
            (method, resource) => {
                let error = error!(
                    Unsupported,
                    "Tunnel does not serve {method} {}; it serves tables, partitions, DDL and the tunnel calls",
                    quote_text(&head.uri.to_string())
                );
                Self::Rejected(match resource {
                    // Clients probe for optional services, and continue after a 404.
                    Resource::Unknown => error.with_kind(ErrorKind::NotFound).into(),
                    _ => ApiError::new("MethodNotAllowed", error),
                })
            }
        }
    }

    /// The method in logs and metrics.
    fn name(&self) -> &'static str {
        match self {
            Self::Tunnel(call) => call.name(),
            Self::GetTunnelEndpoint => "MaxComputeGetTunnelEndpoint",
            Self::GetProject(_) => "MaxComputeGetProject",
            Self::ListTables(_) => "MaxComputeListTables",
            Self::GetTable(_) => "MaxComputeGetTable",
            Self::ListPartitions(_) => "MaxComputeListPartitions",
            Self::GetPartition(_) => "MaxComputeGetPartition",
            Self::CreateInstance(_) => "MaxComputeCreateInstance",
            Self::GetInstance(_) => "MaxComputeGetInstance",
            Self::Rejected(_) => "MaxComputeOther",
        }
    }
}

/// A request that is routed, but not yet authenticated.
struct RoutedRequest {
    route: Route,
    resource: Resource,
    parameters: Parameters,
    head: Parts,
    body: Incoming,
}

impl RoutedRequest {
    fn new(request: Request<Incoming>) -> Self {
        let (head, body) = request.into_parts();
        let parameters = Parameters::parse(head.uri.query().unwrap_or_default());
        let resource = parameters
            .get_text("curr_schema")
            .map_or(Ok(()), require_default_schema)
            .and_then(|()| Resource::parse(&decode_path(head.uri.path())))
            .map_err(ApiError::map_kind(ErrorKind::NotFound, "NoSuchSchema"));
        let (route, resource) = match resource {
            Ok(resource) => (Route::classify(&head, &resource, &parameters), resource),
            Err(error) => (Route::Rejected(error), Resource::Unknown),
        };
        Self {
            route,
            resource,
            parameters,
            head,
            body,
        }
    }

    /// The Java SDK parses only JSON after a tunnel call, and only XML after any other.
    fn has_json_errors(&self) -> bool {
        match self.route {
            Route::Tunnel(call) => !call.has_xml_errors(),
            Route::Rejected(_) => self.head.headers.contains_key("x-odps-tunnel-version"),
            _ => false,
        }
    }
}

/// Answers the requests that arrive at [`Config::maxcompute_listen`](crate::Config::maxcompute_listen).
#[derive(Clone)]
pub(crate) struct MaxComputeRouter {
    context: Arc<MaxComputeContext>,
    header_case: Extensions,
}

impl MaxComputeRouter {
    pub(crate) async fn new(context: MaxComputeContext) -> Result<Self> {
        Ok(Self {
            context: Arc::new(context),
            header_case: build_header_case_extensions().await?,
        })
    }

    /// A server with no token accepts any signature, since clients cannot do without keys.
    async fn authenticate(&self, head: &Parts) -> ApiResult<Caller> {
        let authenticator = &self.context.authenticator;
        if !authenticator.requires_token().await? {
            return Ok(Caller::superuser(Caller::ANONYMOUS_NAME));
        }
        let signature = Signature::parse(&head.headers)?;
        let now_millis = self.context.catalog.environment().now_millis();
        let verify_signature = |secret: &str| signature.verify(head, secret, now_millis);
        authenticator
            .authenticate_access_key(signature.access_id, verify_signature)
            .await
    }

    /// Returns the `Host` header, with its port even if that is the default.
    fn get_authority(&self, head: &Parts) -> Result<String> {
        let host = head.headers.get(HOST).map(|host| host.as_bytes());
        let Some(Ok(authority)) = host.map(Authority::try_from) else {
            bail!(Invalid, "the request has no valid Host header");
        };
        let default_port = if self.context.uses_tls { 443 } else { 80 };
        let port = authority.port_u16().unwrap_or(default_port);
        Ok(format!("{}:{port}", authority.host()))
    }

    /// Returns the response, and the result to log and measure.
    async fn serve_request(
        &self,
        routed: RoutedRequest,
        call: HttpCall,
    ) -> ApiResult<(ApiResponse, Result<()>)> {
        call.require_tls()?;
        let caller = self.authenticate(&routed.head).await?;
        let slot = call.admit_caller(&caller, &routed.head.headers)?;
        let request = ApiRequest {
            caller,
            resource: routed.resource,
            parameters: routed.parameters,
            authority: self.get_authority(&routed.head)?,
            headers: routed.head.headers,
            body: routed.body,
        };
        let context = &*self.context;
        let response = match routed.route {
            Route::Tunnel(call) => serve_tunnel_call(context, call, request).boxed().await?,
            Route::GetTunnelEndpoint => build_response("text/plain", request.authority),
            Route::GetProject(project) => metadata::describe_project(&project),
            Route::ListTables(project) => metadata::list_tables(context, request, &project).await?,
            Route::GetTable(name) => metadata::describe_table(context, request, &name).await?,
            Route::ListPartitions(name) => {
                partitions::list_partitions(context, request, &name).await?
            }
            Route::GetPartition(name) => {
                partitions::describe_partition(context, request, &name).await?
            }
            Route::CreateInstance(project) => {
                return instance::create_instance(context, request, &project).await;
            }
            Route::GetInstance(id) => instance::describe_instance(&id, &request.parameters)?,
            Route::Rejected(error) => return Err(error),
        };
        // The closure owns the slot, so the request counts until its response is sent.
        let hold_slot = move |error| {
            let _ = &slot;
            error
        };
        let response = response.map(|body| body.map_err(hold_slot).boxed_unsync());
        Ok((response, Ok(())))
    }
}

impl HttpHandler for MaxComputeRouter {
    fn handle_request(
        &self,
        request: Request<Incoming>,
        call: HttpCall,
    ) -> BoxFuture<'static, ApiResponse> {
        let routed = RoutedRequest::new(request);
        let has_body = !routed.body.is_end_stream();
        let is_json = routed.has_json_errors();
        let request_id = self.context.catalog.environment().generate_nonce();
        let header_case = self.header_case.clone();
        let (sender, receiver) = oneshot::channel();
        let router = self.clone();
        // As a task, the call is not cancelled between two writes by a client that disconnects.
        call.clone().spawn_handler(routed.route.name(), async move {
            let (response, result) = match router.serve_request(routed, call).boxed().await {
                Ok((response, result)) => (Ok(response), result),
                Err(failure) => {
                    let error = failure.error.clone();
                    (Err(failure), Err(error))
                }
            };
            let _ = sender.send(response);
            result
        });
        async move {
            let request_id = request_id.to_string();
            let result = receiver
                .await
                .unwrap_or_else(|_| Err(error!(Internal, "the request's task failed").into()));
            let mut response =
                result.unwrap_or_else(|error| build_error_response(&error, &request_id, is_json));
            // The rest of a rejected body is not read, so the connection cannot be reused.
            if has_body && !response.status().is_success() {
                set_header(&mut response, "connection", "close");
            }
            set_header(&mut response, "x-odps-request-id", request_id);
            response.extensions_mut().extend(header_case);
            response
        }
        .boxed()
    }
}

fn build_error_response(failure: &ApiError, request_id: &str, is_json: bool) -> ApiResponse {
    let message = failure.error.message();
    let mut response = if is_json {
        let fields = json!({"Code": failure.code, "Message": message, "RequestId": request_id});
        build_json_response(&fields)
    } else {
        Element::new("Error")
            .with_field("Code", failure.code)
            .with_field("Message", message)
            .with_field("RequestId", request_id)
            .with_field("HostId", "tunnel")
            .into_response()
    };
    *response.status_mut() = failure.get_status();
    if let Some((name, value)) = &failure.header {
        set_header(&mut response, name, value);
    }
    response
}
