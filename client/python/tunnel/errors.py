"""One exception class for each error kind."""


class TunnelError(Exception):
    """The base class of Tunnel's exceptions. The message states what failed and how to fix it."""

    kind: str = "internal"
    """The kind's stable name, as in the protocol and in the command line's JSON output."""

    retryable: bool = False
    """Whether the same call may succeed later."""


class InvalidError(TunnelError, ValueError):
    """An argument, or a combination of arguments, is invalid."""

    kind = "invalid"


class BadDataError(TunnelError, ValueError):
    """A record, value or batch does not match the table's schema."""

    kind = "bad-data"


class NotFoundError(TunnelError):
    """There is no such table, partition, version, session or file."""

    kind = "not-found"


class AlreadyExistsError(TunnelError):
    """The table or partition already exists."""

    kind = "already-exists"


class ConflictError(TunnelError):
    """The operation conflicts with another writer's rows, label or schema change."""

    kind = "conflict"


class IncompleteError(TunnelError):
    """The session's blocks do not match those listed in the commit. The session is still open."""

    kind = "incomplete"


class ClosedError(TunnelError):
    """The session, writer or reader is closed."""

    kind = "closed"


class ChecksumError(TunnelError):
    """A stream failed its checksum on every attempt."""

    kind = "checksum"


class DamagedError(TunnelError):
    """Stored data is corrupt."""

    kind = "damaged"


class LimitError(TunnelError):
    """A documented limit was exceeded."""

    kind = "limit"


class UnsupportedError(TunnelError):
    """A type, format or table feature is not supported."""

    kind = "unsupported"


class UnauthenticatedError(TunnelError):
    """The token is missing, invalid or expired."""

    kind = "unauthenticated"


class DeniedError(TunnelError):
    """The token lacks the required permission."""

    kind = "denied"


class TlsError(TunnelError):
    """A TLS connection could not be established."""

    kind = "tls"


class UnavailableError(TunnelError):
    """The network, a server or a store failed until the retry timeout."""

    kind = "unavailable"


class StorageError(TunnelError):
    """A file or store operation failed permanently, as with a full disk or a missing permission."""

    kind = "storage"


class OutcomeUnknownError(TunnelError):
    """A commit received no response. Commit the session again to learn the outcome."""

    kind = "outcome-unknown"


_CLASS_BY_KIND = {error_class.kind: error_class for error_class in TunnelError.__subclasses__()}


def _create_error(kind: str, message: str, retryable: bool) -> TunnelError:
    """Called by the native module."""
    error = _CLASS_BY_KIND.get(kind, TunnelError)(message)
    error.kind = kind
    error.retryable = retryable
    return error
