"""Reads database URLs, as people write them and as managed services hand them out."""

from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from sqlalchemy import URL

from bridge.errors import ConfigError
from bridge.text import suggest
from bridge.transports.dsn import Dsn
from bridge.transports.sql.dialects import DIALECTS, Dialect
from bridge.transports.sql.endpoint import FEWEST_CONNECTIONS, USUAL_CONNECTIONS, Endpoint
from bridge.transports.sql.urls import mysql, postgres
from bridge.transports.sql.urls.query import Query

_ISOLATION_LEVELS = ("READ UNCOMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE")
_THIS_MACHINE = (None, "localhost", "127.0.0.1", "::1")


def endpoint_of(dsn: Dsn, root: Path) -> Endpoint:
    family = dsn.scheme.partition("+")[0]
    if family not in DIALECTS:
        raise ConfigError(f"'{family}://' is no SQL database. {suggest(family, DIALECTS)}")
    dialect, name = DIALECTS[family], unquote(dsn.path.removeprefix("/"))
    if dialect.name == "sqlite":
        if not dsn.path.startswith("/") or name in ("", ":memory:"):
            raise ConfigError(
                "An SQLite DSN names a file: sqlite:///var/broker.db under the project root, "
                "or sqlite:////var/lib/broker.db with four slashes. For no file, use "
                "in-memory://."
            )
        path = (root / name).absolute()
        return Endpoint(dialect, URL.create("sqlite", database=str(path)), f"sqlite:///{path}")
    if len(dsn.hosts) > 1:
        raise ConfigError("A database DSN takes one host. Name the primary, or a proxy.")
    host, port = dsn.hosts[0] if dsn.hosts else (None, None)
    url = URL.create(dialect.driver, dsn.user, dsn.password, host, port, name or None)
    return _server_endpoint(dialect, url, dsn.query)


def _server_endpoint(dialect: Dialect, url: URL, options: dict[str, Any]) -> Endpoint:
    reader = mysql if dialect.name == "mysql" else postgres
    query = Query(reader.PRODUCT, options)
    # Doctrine's additions to a DATABASE_URL. We always speak full UTF-8.
    query.ignore("serverVersion", "charset")
    # Prisma's and asyncpg's. We prepare no statements.
    query.ignore("statement_cache_size", "prepared_statement_cache_size")
    query.refuse("sslidentity", "Convert the file to a certificate and a key in PEM format.")
    for name in ("socket_timeout", "command_timeout"):
        query.refuse(name, "Remove it. A transport's `send_timeout` limits its statements.")
    levels = {level.lower(): level for level in _ISOLATION_LEVELS}
    pooling: dict[str, Any] = {
        "connection_limit": _connection_limit(query),
        "pool_timeout": query.seconds("pool_timeout"),
        "handler_isolation": query.choice("isolation_level", levels),
    }
    endpoint: Endpoint = reader.read(Endpoint(dialect, url, "", **pooling), query)
    query.require_all_read()
    url = endpoint.url
    host = _socket_of(url) or url.host
    hosts = ((host, url.port),) if host else ()
    address = Dsn(dialect.name, hosts=hosts, path=f"/{url.database}" if url.database else "")
    return replace(endpoint, address=repr(address))


def _connection_limit(query: Query) -> int:
    limit = query.number("connection_limit")
    if limit is not None and limit < FEWEST_CONNECTIONS:
        raise ConfigError(
            f"'connection_limit' cannot be {limit}: a worker may need {FEWEST_CONNECTIONS} "
            "connections at once. Raise it, or remove it. Connections open only when needed."
        )
    return limit or USUAL_CONNECTIONS


def lead_to_one_database(ours: Endpoint, theirs: URL) -> bool:
    """Whether another engine's URL leads to the endpoint's very database."""
    dialect = DIALECTS.get(theirs.get_backend_name())
    if dialect is not ours.dialect:
        return False
    if dialect.name == "sqlite":
        return Path(theirs.database or "").resolve() == Path(ours.url.database or "").resolve()
    if dialect.name == "mysql":
        theirs = mysql.with_option_file(theirs)
    our_socket, their_socket = _socket_of(ours.url), _socket_of(theirs)
    if our_socket and their_socket and our_socket != their_socket:
        return False
    return _place(ours.url, dialect) == _place(theirs, dialect)


def _place(url: URL, dialect: Dialect) -> tuple[object, ...]:
    host = url.query.get("host") or url.host
    if _socket_of(url) or host in _THIS_MACHINE:
        host = None
    port = url.query.get("port") or url.port or dialect.default_port
    return host, str(port), url.query.get("dbname") or url.database or None


def _socket_of(url: URL) -> str | None:
    place = str(url.query.get("unix_socket") or url.query.get("host") or url.host)
    return place if place.startswith("/") else None
