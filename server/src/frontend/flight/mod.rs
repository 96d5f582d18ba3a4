//! The Arrow Flight front end, which calls the same services as `tunnel.v1`.

mod action;
mod command;
mod get;
mod ipc;
mod put;
mod service;
mod text_columns;

pub(super) use service::FlightFrontend;
