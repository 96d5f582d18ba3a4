"""Handles that survive a fork or pickling, by reconnecting in the process that next uses them."""

import os
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from . import _native
from ._progress import ProgressReporter
from .errors import InvalidError, StorageError, UnauthenticatedError
from .options import FilePath

NativeSession = TypeVar("NativeSession")

_PATH_SETTINGS = ("config", "token_file", "ca_cert", "client_cert", "client_key")
# Unpickling finds a connection here, with its token, in the process that created it or a fork.
_connections_by_id: weakref.WeakValueDictionary[str, "Connection"] = weakref.WeakValueDictionary()


def _to_absolute_location(store: FilePath) -> str:
    location = os.fspath(store)
    return location if not location or "://" in location else str(Path(location).absolute())


def _make_paths_absolute(settings: dict[str, Any]) -> None:
    """Make the settings independent of the working directory of the process that uses them."""
    for name in _PATH_SETTINGS:
        if settings[name] is not None:
            settings[name] = Path(settings[name]).absolute()
    if settings["store"] is not None:
        settings["store"] = _to_absolute_location(settings["store"])
    stores = settings["stores"] or {}
    settings["stores"] = {name: _to_absolute_location(store) for name, store in stores.items()}


class Connection:
    """Connection settings, and this process's native client. Its pickle never contains the token."""

    def __init__(
        self,
        connection_id: str,
        settings: dict[str, Any],
        requires_token: bool,
        token: str | None = None,
    ) -> None:
        self.settings = settings
        self._id = connection_id
        self._requires_token = requires_token
        self._token = token
        self._client: _native.Client | None = None
        self._process_id: int | None = None
        _connections_by_id[connection_id] = self

    @classmethod
    def open(cls, token: str | None, **settings: Any) -> Self:
        if token is not None and settings["token_file"] is not None:
            raise InvalidError("token cannot be combined with token_file; pass one")
        _make_paths_absolute(settings)
        connection = cls(uuid.uuid4().hex, settings, token is not None, token)
        # Record what the environment supplied, since another process may have a different one.
        info = connection.native.get_info()
        settings["project"] = info["project"]
        if info["is_embedded"]:
            settings["store"] = _to_absolute_location(info["location"])
            connection._requires_token = False
        else:
            settings["endpoint"] = info["location"]
        return connection

    @property
    def native(self) -> _native.Client:
        if self._client is None or self._process_id != os.getpid():
            settings = self.settings.copy()
            settings["token"] = self._resolve_token(settings.pop("token_file"))
            self._client = _native.Client(settings, ProgressReporter(False))
            self._process_id = os.getpid()
        return self._client

    def _resolve_token(self, token_file: Path | None) -> str | None:
        if token_file is not None:
            try:
                return token_file.read_text(errors="replace")
            except OSError as cause:
                raise StorageError(f"cannot read the token_file: {cause}") from cause
        if self._requires_token and self._token is None and not os.environ.get("TUNNEL_TOKEN"):
            raise UnauthenticatedError(
                "this client was unpickled, and a pickle never contains a token; "
                "set TUNNEL_TOKEN in this process, or create the client with token_file"
            )
        return self._token

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_connection, (self._id, self.settings, self._requires_token)


def _restore_connection(
    connection_id: str, settings: dict[str, Any], requires_token: bool
) -> Connection:
    # This must not connect: a pool hangs if one of its workers fails to unpickle a task.
    existing_connection = _connections_by_id.get(connection_id)
    return existing_connection or Connection(connection_id, settings, requires_token)


class SessionHandle(Generic[NativeSession]):
    """A native session that is attached again by its id after a fork or unpickling."""

    def __init__(
        self,
        connection: Connection,
        session_id: str,
        attach_session: Callable[[_native.Client, str], NativeSession],
        session: NativeSession | None = None,
    ) -> None:
        self.connection = connection
        self._session_id = session_id
        self._attach_session = attach_session
        self._session = session
        self._process_id = os.getpid()

    @property
    def native(self) -> NativeSession:
        if self._session is None or self._process_id != os.getpid():
            self._session = self._attach_session(self.connection.native, self._session_id)
            self._process_id = os.getpid()
        return self._session

    def __reduce__(self) -> tuple[Any, ...]:
        return SessionHandle, (self.connection, self._session_id, self._attach_session)
