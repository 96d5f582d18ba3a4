//! Runs the SQL task of an instance, and reports its outcome.

use std::time::Duration;

use http::StatusCode;
use http_body::Body;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use tunnel_runtime::cpu;
use tunnel_table::build_table_not_found_error;
use tunnel_types::limits::MIB;
use tunnel_types::{Error, ErrorKind, Result, bail, error};

use super::context::MaxComputeContext;
use super::error::{ApiError, ApiResult};
use super::instance_id::{Instance, Outcome, SelectedRows};
use super::job::{SqlTask, parse_job};
use super::parameters::Parameters;
use super::request::ApiRequest;
use super::response::{ApiResponse, build_empty_response, set_header};
use super::xml::{Element, format_date};
use crate::auth::{Caller, Permission};
use crate::frontend::request_stream::run_with_idle_timeout;
use crate::service::ddl::parser::Dialect;
use crate::service::ddl::statement::{Projection, Query, Statement};

/// Leaves capacity for the XML escapes of the longest SQL text.
const MAX_BODY_BYTES: usize = 4 * MIB;
/// An ordinary statement never waits for the memory that transfers hold.
const MAX_UNRESERVED_BODY_BYTES: usize = 16 << 10;
/// The body, and the texts that are parsed from it.
const MEMORY_BYTES_PER_BODY_BYTE: usize = 3;
/// The message of a failure is part of the instance's id, and so of a URL.
const MAX_MESSAGE_BYTES: usize = 1000;

/// How the result of a failed task starts. Clients choose an exception by its code.
const PARSE_FAILURE: &str = "ODPS-0130161:Parse exception";
const SEMANTIC_FAILURE: &str = "ODPS-0130071:Semantic analysis exception";
const PERMISSION_FAILURE: &str = "ODPS-0130013:Authorization exception";
const MISSING_TABLE_FAILURE: &str = "ODPS-0130131:Table not found";
const EXISTING_TABLE_FAILURE: &str = "ODPS-0130211:Table or view already exists";
const EXECUTION_FAILURE: &str = "ODPS-0110061:Failed to run ddltask";

struct TaskFailure {
    heading: &'static str,
    error: Error,
}

impl From<Error> for TaskFailure {
    fn from(error: Error) -> Self {
        let heading = match error.kind() {
            ErrorKind::Invalid | ErrorKind::Unsupported => SEMANTIC_FAILURE,
            ErrorKind::Denied => PERMISSION_FAILURE,
            ErrorKind::NotFound => MISSING_TABLE_FAILURE,
            ErrorKind::AlreadyExists => EXISTING_TABLE_FAILURE,
            _ => EXECUTION_FAILURE,
        };
        Self { heading, error }
    }
}

/// Runs the job in the request's body to its end. Returns the response, and the error of a failed
/// task, which the client learns from the instance instead.
pub(super) async fn create_instance(
    context: &MaxComputeContext,
    request: ApiRequest,
    project: &str,
) -> ApiResult<(ApiResponse, Result<()>)> {
    let started_at = context.catalog.environment().now_millis();
    let declared_bytes = request.body.size_hint().upper().unwrap_or(u64::MAX);
    let body_bytes = declared_bytes.min(MAX_BODY_BYTES as u64) as usize;
    let _reservation = if body_bytes > MAX_UNRESERVED_BODY_BYTES {
        let memory_bytes = MEMORY_BYTES_PER_BODY_BYTE * body_bytes;
        Some(context.memory_pool.reserve(memory_bytes).await?)
    } else {
        None
    };
    let task = receive_task(request.body, context.limits.idle_timeout()).await?;

    let (outcome, result) = match run_task(context, &request.caller, &task, project).await {
        Ok(outcome) => (outcome, Ok(())),
        Err(TaskFailure { heading, error }) => {
            let message = error.message();
            let message = &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)];
            (
                Outcome::Failure(format!("{heading} - {message}")),
                Err(error),
            )
        }
    };
    let instance = Instance {
        started_at,
        owner: request.caller.name,
        task_name: task.name,
        outcome,
    };
    let mut response = build_empty_response();
    *response.status_mut() = StatusCode::CREATED;
    let location = format!("/projects/{project}/instances/{}", instance.format_id());
    set_header(&mut response, "location", location);
    Ok((response, result))
}

async fn receive_task(body: Incoming, timeout: Duration) -> Result<SqlTask> {
    let receiving = Limited::new(body, MAX_BODY_BYTES).collect();
    let bytes = match run_with_idle_timeout(receiving, timeout).await? {
        Ok(content) => content.to_bytes(),
        Err(cause) if cause.is::<LengthLimitError>() => bail!(
            Limit,
            "the job exceeds the limit of {} MiB; split its statements among several",
            MAX_BODY_BYTES / MIB
        ),
        Err(cause) => {
            let context = "the body is incomplete";
            return Err(Error::from_source(ErrorKind::Invalid, context, cause));
        }
    };
    cpu::spawn(move || match str::from_utf8(&bytes) {
        Ok(document) => parse_job(document),
        Err(_) => bail!(Invalid, "the body is not UTF-8"),
    })
    .await
}

/// Runs the statements in order, up to the first failure.
async fn run_task(
    context: &MaxComputeContext,
    caller: &Caller,
    task: &SqlTask,
    project: &str,
) -> Result<Outcome, TaskFailure> {
    let mut dialect = Dialect::MaxCompute {
        uses_schemas: false,
    };
    for (key, value) in &task.settings {
        dialect.apply_setting(key, value)?;
    }
    let ddl = &context.services.ddl;
    let parsing = ddl.parse_sql(&task.query, project, dialect);
    let (mut statements, _reservation) = parsing.await.map_err(|error| match error.kind() {
        ErrorKind::Invalid => TaskFailure {
            heading: PARSE_FAILURE,
            error,
        },
        _ => error.into(),
    })?;
    if let [Statement::Select(_)] = statements[..]
        && let Some(Statement::Select(query)) = statements.pop()
    {
        return Ok(Outcome::Rows(select_rows(context, caller, query).await?));
    }
    if statements.iter().any(is_query) {
        return Err(build_unsupported_query_error().into());
    }
    let statement_count = statements.len();
    for (index, statement) in statements.into_iter().enumerate() {
        // For these, what is missing or exists may be a partition instead.
        let missing_table_error = match &statement {
            Statement::AddPartitions { name, .. }
            | Statement::DropPartitions { name, .. }
            | Statement::TruncateTable { name, .. } => Some(build_table_not_found_error(name)),
            _ => None,
        };
        let Err(error) = Box::pin(ddl.execute_statement(caller, statement)).await else {
            continue;
        };
        let is_about_partition = missing_table_error.is_some_and(|other| other != error)
            && matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AlreadyExists);
        let mut failure = TaskFailure::from(error);
        if is_about_partition {
            failure.heading = EXECUTION_FAILURE;
        }
        if statement_count > 1 {
            let position = format!("statement {} of {statement_count}", index + 1);
            failure.error = failure.error.with_context(position);
        }
        return Err(failure);
    }
    Ok(Outcome::Success)
}

/// Returns whether `statement` has a result, or needs a query engine.
fn is_query(statement: &Statement) -> bool {
    matches!(
        statement,
        Statement::Select(_)
            | Statement::Describe { .. }
            | Statement::ShowProjects
            | Statement::ShowProperties { .. }
            | Statement::ShowTables { .. }
            | Statement::ShowPartitions { .. }
            | Statement::Unsupported { .. }
    )
}

fn build_unsupported_query_error() -> Error {
    error!(
        Unsupported,
        "Tunnel is not a query engine. An instance runs CREATE TABLE, ALTER TABLE, DROP TABLE, TRUNCATE TABLE and DELETE, or one \
         SELECT * FROM table [WHERE partition_column = value [AND ...]]. For any other query, open the Delta table that `tunnel describe` locates"
    )
}

async fn select_rows(
    context: &MaxComputeContext,
    caller: &Caller,
    query: Query,
) -> Result<SelectedRows> {
    if query.projection != Projection::Columns(Vec::new()) || query.limit.is_some() {
        return Err(build_unsupported_query_error());
    }
    caller.require_permission(Permission::Read, &query.name)?;
    let snapshot = context.catalog.load_table(&query.name).await?.snapshot;
    let (target, predicate) = match query.filter {
        Some(clause) => clause.resolve(&query.name, snapshot.schema())?,
        None => (query.name.into(), None),
    };
    if predicate.is_some() {
        return Err(build_unsupported_query_error());
    }
    Ok(SelectedRows {
        target,
        table_id: snapshot.table_id().into(),
        version: snapshot.version(),
    })
}

/// Returns the instance's source, or one document that has its status and its task's result.
pub(super) fn describe_instance(id: &str, parameters: &Parameters) -> ApiResult<ApiResponse> {
    let instance = Instance::parse_id(id)?;
    if parameters.contains("source") {
        let task = Element::new("SQL").with_field("Name", &instance.task_name);
        let job = Element::new("Job").with_child(Element::new("Tasks").with_child(task));
        return Ok(job.into_response());
    }
    let (status, result) = match &instance.outcome {
        // A client would take an empty result for a table with no rows.
        Outcome::Rows(_) if parameters.contains("result") => {
            let error = error!(
                Unsupported,
                "the rows of a SELECT are not available as text; read them with the instance tunnel"
            );
            return Err(ApiError::new("NotSupportedError", error));
        }
        Outcome::Success | Outcome::Rows(_) => ("Success", ""),
        Outcome::Failure(text) => ("Failed", text.as_str()),
    };
    let date = format_date(instance.started_at);
    let result = Element::new("Result")
        .with_attribute("Format", "text")
        .with_text(result);
    let task = Element::new("Task")
        .with_attribute("Type", "SQL")
        .with_field("Name", &instance.task_name)
        .with_field("StartTime", &date)
        .with_field("EndTime", &date)
        .with_field("Status", status)
        .with_child(result);
    let mut response = Element::new("Instance")
        .with_field("Status", "Terminated")
        .with_child(Element::new("Tasks").with_child(task))
        .into_response();
    set_header(&mut response, "x-odps-owner", &instance.owner);
    set_header(&mut response, "x-odps-start-time", &date);
    set_header(&mut response, "x-odps-end-time", &date);
    Ok(response)
}
