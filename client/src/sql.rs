//! Runs SQL statements, and retries them if they only read.

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tonic::Response;
use tunnel_proto::{status_to_error, v1};
use tunnel_types::{Lexer, Result};

use crate::transport::{Stub, Transport, mark_outcome_unknown};

const READ_ONLY_KEYWORDS: [&str; 4] = ["SELECT", "SHOW", "DESC", "DESCRIBE"];
const UNKNOWN_OUTCOME_HINT: &str = "inspect the table before running the statement again";

type ResultStream = BoxStream<'static, Result<v1::SqlResult>>;

pub(crate) async fn run_statements(
    transport: &Transport,
    statements: &str,
    project: &str,
) -> Result<ResultStream> {
    let request = v1::SqlRequest {
        statements: statements.into(),
        project: project.into(),
    };
    if is_read_only(statements) {
        return run_read_only_statements(transport, request).await;
    }
    let send = async |mut stub: Stub| stub.sql(request).await;
    let results = transport.call_once(UNKNOWN_OUTCOME_HINT, send).await?;
    let to_error = |status| mark_outcome_unknown(status_to_error(status), UNKNOWN_OUTCOME_HINT);
    Ok(results.map_err(to_error).boxed())
}

/// Retries until the first result arrives. After that, a retry would yield results twice.
async fn run_read_only_statements(
    transport: &Transport,
    request: v1::SqlRequest,
) -> Result<ResultStream> {
    let send = async |mut stub: Stub, request| {
        let mut results = stub.sql(request).await?.into_inner();
        let first_result = results.message().await?;
        Ok(Response::new(
            stream::iter(first_result.map(Ok)).chain(results),
        ))
    };
    let results = transport.call_with_retry(request, send).await?;
    Ok(results.map_err(status_to_error).boxed())
}

/// Returns whether every statement is of a kind that changes no table.
fn is_read_only(statements: &str) -> bool {
    let Ok(mut lexer) = Lexer::new(statements) else {
        return false;
    };
    while !lexer.is_at_end() {
        if lexer.consume_symbol(';') {
            continue;
        }
        if !READ_ONLY_KEYWORDS
            .iter()
            .any(|keyword| lexer.consume_keywords(keyword))
        {
            return false;
        }
        while !lexer.is_at_end() && !lexer.is_next_symbol(';') {
            lexer.skip_token();
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn script_is_read_only_if_every_statement_is() {
        for (statements, expected) in [
            ("show tables; DESC t;; select * from t", true),
            (
                "SELECT * FROM t WHERE p = '; DROP TABLE t' -- ; DROP TABLE t",
                true,
            ),
            ("SHOW TABLES; DROP TABLE t", false),
            ("-- SELECT\nALTER TABLE t DROP PARTITION (p=1)", false),
        ] {
            assert_eq!(is_read_only(statements), expected, "{statements}");
        }
    }
}
