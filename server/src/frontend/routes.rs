//! Assembles the request path. From the outside in, a call passes through:
//!
//! 1. [`AuthService`], so that no body is decoded before its sender is authenticated and
//!    [`RequestLimiter`] has bounded its decoded size.
//! 2. tonic's generated server, which limits the size of a message and decodes it.
//! 3. A front end, which translates it to domain types.
//! 4. [`CallDispatcher`], which logs and measures the call, runs it to completion even if the
//!    client disconnects, and maps its error to a gRPC status.
//! 5. A service, which checks the caller's permissions and does the work.

use std::time::Duration;

use arrow_flight::flight_service_server::FlightServiceServer;
pub(crate) use tonic::service::Routes;
use tonic_health::server::HealthReporter;
use tunnel_proto::limits::{MAX_DECOMPRESSED_BATCH_BYTES, MAX_MESSAGE_BYTES};
use tunnel_proto::v1;
use tunnel_proto::v1::tunnel_server::TunnelServer;
use tunnel_types::{Error, ErrorKind, Result};

use super::auth_layer::{AuthPolicy, AuthService};
use super::dispatch::CallDispatcher;
use super::flight::FlightFrontend;
use super::grpc::GrpcFrontend;
use super::request_limits::RequestLimiter;
use crate::service::registry::Services;

/// Builds the routes of `tunnel.v1` and Arrow Flight.
pub(crate) fn build_routes(
    services: &Services,
    dispatcher: CallDispatcher,
    auth_policy: AuthPolicy,
    idle_timeout: Duration,
) -> Routes {
    let grpc = GrpcFrontend::new(services, dispatcher.clone(), idle_timeout);
    let grpc = TunnelServer::new(grpc).max_decoding_message_size(MAX_MESSAGE_BYTES);
    // Flight cannot split a batch over several messages, so its limit is higher.
    let flight = FlightFrontend::new(services, dispatcher, idle_timeout);
    let flight =
        FlightServiceServer::new(flight).max_decoding_message_size(MAX_DECOMPRESSED_BATCH_BYTES);
    let limiter = RequestLimiter::new();
    Routes::new(AuthService::new(auth_policy.clone(), limiter.clone(), grpc))
        .add_service(AuthService::new(auth_policy, limiter, flight))
}

/// Adds gRPC health checking and reflection, which need no token.
pub(super) fn add_health_and_reflection(routes: Routes) -> Result<(Routes, HealthReporter)> {
    let (health_reporter, health_service) = tonic_health::server::health_reporter();
    let configure_reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let reflection_error = |cause| {
        Error::from_source(
            ErrorKind::Internal,
            "cannot build the reflection service",
            cause,
        )
    };
    let routes = routes
        .add_service(health_service)
        .add_service(
            configure_reflection()
                .build_v1()
                .map_err(reflection_error)?,
        )
        .add_service(
            configure_reflection()
                .build_v1alpha()
                .map_err(reflection_error)?,
        );
    Ok((routes, health_reporter))
}
