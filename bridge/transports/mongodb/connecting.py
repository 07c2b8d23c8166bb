"""From a DSN to collections, on a client that is made at its first use in each process."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote_plus, urlencode

import pymongo
from pymongo import MongoClient, ReadPreference, WriteConcern
from pymongo.common import validate
from pymongo.errors import PyMongoError
from pymongo.read_concern import ReadConcern

from bridge.errors import ConfigError
from bridge.forking import at_fork
from bridge.transports.dsn import Dsn, join_host

_GOODBYE_SECONDS = 2


def server_of(dsn: Dsn) -> str:
    """The hosts, as a URL has them."""
    if dsn.scheme not in ("mongodb", "mongodb+srv"):
        raise ConfigError(f"MongoDB has no '{dsn.scheme}://'. Write mongodb:// or mongodb+srv://.")
    if dsn.scheme == "mongodb+srv" and (len(dsn.hosts) != 1 or dsn.hosts[0][1]):
        raise ConfigError(
            "A mongodb+srv:// DSN has one host name and no port. To list servers, use mongodb://."
        )
    return ",".join(join_host(*host) for host in dsn.hosts) or "localhost"


def driver_url(dsn: Dsn, settings: Mapping[str, Any]) -> str:
    """`settings` are those of the DSN's options that are not ours."""
    for name, value in settings.items():
        try:
            validate(name.lower(), value)
        except (PyMongoError, ValueError, TypeError, OSError):
            raise ConfigError(f"MongoDB's driver does not take the option '{name}' so.") from None
    login = ":".join(quote_plus(part) for part in (dsn.user, dsn.password) if part is not None)
    authority = f"{login}@{server_of(dsn)}" if login else server_of(dsn)
    # The driver splits lists such as `a:1,b:2` before it decodes them.
    query = f"?{urlencode(settings, safe=':,')}" if settings else ""
    return f"{dsn.scheme}://{authority}{dsn.path or '/'}{query}"


class Connection:
    def __init__(self, url: str, database: str) -> None:
        self._url = url
        self._database = database
        self._forget_client()
        at_fork("after_in_child", self._forget_client)

    def _forget_client(self) -> None:
        self._lock = threading.Lock()
        self._client: MongoClient[Any] | None = None
        self._collections: dict[tuple[str, bool], Any] = {}

    def client(self) -> MongoClient[Any]:
        with self._lock:
            if self._client is None:
                self._client = MongoClient(self._url, tz_aware=True)
            return self._client

    def collection(self, name: str, durable: bool) -> Any:
        collections = self._collections
        if (name, durable) not in collections:
            # Whatever the DSN prefers, a worker must read back the claim that it has just written.
            collections[name, durable] = self.client()[self._database].get_collection(
                name,
                read_preference=ReadPreference.PRIMARY,
                read_concern=ReadConcern("local"),
                write_concern=WriteConcern("majority", j=True) if durable else WriteConcern(1),
            )
        return collections[name, durable]

    def close(self) -> None:
        client = self._client
        self._forget_client()
        if client is not None:
            with suppress(PyMongoError), pymongo.timeout(_GOODBYE_SECONDS):
                client.close()
