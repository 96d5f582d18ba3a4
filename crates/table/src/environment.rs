//! The clock and the source of randomness, injected so that a simulation can replace them.

use std::time::SystemTime;

use tunnel_runtime::to_unix_millis;
use tunnel_types::SessionId;
use uuid::Uuid;

/// A replica's sources of nondeterminism, other than its stores and requests.
///
/// Sleeps and deadlines use Tokio's clock instead.
pub trait Environment: Send + Sync {
    /// Returns the time in milliseconds since the Unix epoch.
    fn now_millis(&self) -> i64;

    /// Returns unpredictable bits that no other writer will generate.
    fn generate_random(&self) -> u128;

    /// Returns an id that sorts after all that this replica generated before.
    fn generate_session_id(&self) -> SessionId;

    /// Returns a random UUID in its hyphenated form.
    fn generate_nonce(&self) -> String {
        let random_bytes = self.generate_random().to_be_bytes();
        let uuid = uuid::Builder::from_random_bytes(random_bytes).into_uuid();
        uuid.to_string()
    }
}

/// The operating system's clock and random number generator.
#[derive(Clone, Copy, Debug)]
pub struct SystemEnvironment;

impl Environment for SystemEnvironment {
    fn now_millis(&self) -> i64 {
        to_unix_millis(SystemTime::now())
    }

    fn generate_random(&self) -> u128 {
        Uuid::new_v4().as_u128()
    }

    fn generate_session_id(&self) -> SessionId {
        SessionId(Uuid::now_v7().as_u128())
    }
}
