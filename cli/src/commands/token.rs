//! `tunnel token`.

use std::time::Duration;

use clap::Subcommand;
use serde_json::{Value, json};
use tunnel_client::{Client, v1};
use tunnel_jobs::format_timestamp;
use tunnel_types::Result;
use tunnel_types::units::parse_duration;

use super::table::optional_string_to_json;
use crate::context::Context;
use crate::exit::CommandResult;
use crate::output::console::Console;
use crate::output::text::format_json_table;

#[derive(Subcommand)]
pub(crate) enum Token {
    /// Creates a token, and prints only its secret, which cannot be shown again
    Create {
        name: String,
        /// read, append, write or admin, followed by :PROJECT.TABLE, where * matches any name. May be repeated
        #[arg(
            long = "grant",
            value_name = "GRANT",
            required = true,
            value_delimiter = ','
        )]
        grants: Vec<String>,
        /// Additional grants
        #[arg(value_name = "GRANT", hide = true)]
        positional_grants: Vec<String>,
        /// The token's lifetime, such as 90d. By default, it is valid until it is revoked
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        expires: Option<Duration>,
        /// Prints an access id and key for MaxCompute's clients instead. The server needs TUNNEL_SIGNING_KEY
        #[arg(long)]
        access_key: bool,
    },
    /// Lists the tokens' names and grants
    List,
    /// Revokes a token, which takes effect on every replica within seconds
    Revoke { name: String },
}

impl Token {
    pub(super) async fn run(self, context: &Context) -> CommandResult {
        context
            .run_with_client(async |client| Ok(self.send_request(client, &context.console).await?))
            .await
    }

    async fn send_request(self, client: &Client, console: &Console) -> Result<()> {
        match self {
            Self::Create {
                name,
                mut grants,
                positional_grants,
                expires,
                access_key,
            } => {
                grants.extend(positional_grants);
                let token = if access_key {
                    client.create_access_key(&name, &grants, expires).await?
                } else {
                    client.create_token(&name, &grants, expires).await?
                };
                let mut result = token_to_json(&token);
                result["token"] = json!(token.secret);
                let text = if access_key {
                    result["access_key"] = json!(token.access_key);
                    format!(
                        "access_id={}\naccess_key={}\n",
                        token.access_id, token.access_key
                    )
                } else {
                    format!("{}\n", token.secret)
                };
                console.print_result(&result, || text)
            }
            Self::List => {
                let tokens = client.list_tokens().await?;
                let result: Value = tokens.iter().map(token_to_json).collect();
                console.print_result(&result, || {
                    let keys = ["name", "grants", "created_at", "expires_at", "access_id"];
                    format_json_table(&result, &keys)
                })
            }
            Self::Revoke { name } => {
                client.revoke_token(&name).await?;
                console.print_summary(
                    &json!({"name": name, "revoked": true}),
                    &format!("revoked the token {name}"),
                );
                Ok(())
            }
        }
    }
}

fn token_to_json(token: &v1::Token) -> Value {
    json!({
        "name": token.name,
        "grants": token.grants,
        "created_at": format_timestamp(token.created_at),
        "expires_at": token.expires_at.map(format_timestamp),
        "access_id": optional_string_to_json(&token.access_id),
    })
}
