//! Command failures and their exit codes.

use tunnel_types::{Error, ErrorKind};

pub(crate) const HELP: &str = "\
Exit codes:
  0    success
  1    failed, and nothing changed; the message says what to fix
  2    usage error
  3    partially completed; the message says which part
  4    transient failure, and nothing changed; safe to retry
  5    outcome unknown; the message says how to find out
  130  interrupted
  141  standard output was closed by its reader";

pub(crate) const INTERRUPTED: i32 = 130;

pub(crate) type CommandResult<T = ()> = Result<T, Failure>;

/// The error that ended a command.
pub(crate) struct Failure {
    pub(crate) error: Error,
    /// Whether part of the work took effect.
    pub(crate) is_partial: bool,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self {
            error,
            is_partial: false,
        }
    }
}

impl Failure {
    pub(crate) fn exit_code(&self) -> i32 {
        match self.error.kind() {
            ErrorKind::OutcomeUnknown => 5,
            ErrorKind::Interrupted => INTERRUPTED,
            ErrorKind::PipeClosed => 141,
            _ if self.is_partial => 3,
            ErrorKind::Invalid => 2,
            _ if self.error.is_retryable() => 4,
            _ => 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exit_code_depends_on_the_kind_and_on_partial_effects() {
        for (kind, expected_codes) in [
            (ErrorKind::BadData, [1, 3]),
            (ErrorKind::Invalid, [2, 3]),
            (ErrorKind::Unavailable, [4, 3]),
            (ErrorKind::OutcomeUnknown, [5, 5]),
            (ErrorKind::Interrupted, [130, 130]),
            (ErrorKind::PipeClosed, [141, 141]),
        ] {
            let exit_codes = [false, true].map(|is_partial| {
                let error = Error::new(kind, "");
                Failure { error, is_partial }.exit_code()
            });
            assert_eq!(exit_codes, expected_codes, "{kind:?}");
        }
    }
}
