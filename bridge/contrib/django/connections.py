"""Django's database connections, as a worker and as the SQL transport need them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from asgiref.sync import sync_to_async
from django.db import connections, reset_queries
from sqlalchemy import URL

from bridge.awaiting import is_on_loop, wait_for
from bridge.envelope import Envelope
from bridge.middleware.base import CallNext
from bridge.stamps import ReceivedStamp

#: They shape Django's own pool, cursors and Python values, and not the way to the server.
_DJANGOS_OWN = {
    "autocommit",
    "context",
    "conv",
    "cursor_factory",
    "pool",
    "prepare_threshold",
    "server_side_binding",
    "use_unicode",
}
#: Keys of MySQL's `ssl` that are not simply a DSN's option without its prefix.
_TLS_NAMES = {"password": "ssl_key_password", "verify_mode": "ssl_verify_cert"}


def refresh_connections(envelope: Envelope, call_next: CallNext) -> Envelope:
    """Does around a received message what Django does around a request."""
    if envelope.last(ReceivedStamp) is None:
        return call_next(envelope)
    _refresh_where_handlers_query()
    try:
        return call_next(envelope)
    finally:
        _refresh_where_handlers_query()


def _refresh_where_handlers_query() -> None:
    if is_on_loop():
        wait_for(sync_to_async(_refresh)())
    else:
        _refresh()


def _refresh() -> None:
    reset_queries()
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:  # As it is throughout a TestCase.
            connection.close_if_unusable_or_obsolete()


def url_of(connection: Any) -> URL | None:
    """None for a database that no SQL transport can use."""
    config, vendor = connection.settings_dict, connection.vendor
    if vendor == "sqlite":
        return URL.create("sqlite", database=str(Path(config["NAME"]).absolute()))
    if vendor not in ("postgresql", "mysql"):
        return None
    host = config["HOST"] or None
    query = _options_of(connection)
    if host and host.startswith("/"):
        query["host" if vendor == "postgresql" else "unix_socket"], host = host, None
    login = config["USER"] or None, config["PASSWORD"] or None
    return URL.create(vendor, *login, host, int(config["PORT"] or 0) or None, config["NAME"], query)


def dsn_of(url: URL) -> str:
    """SQLAlchemy would write a space in an option as a plus, which a DSN takes literally."""
    location = url.set(query={}).render_as_string(hide_password=False)
    return f"{location}?{urlencode(url.query, quote_via=quote)}" if url.query else location


def _options_of(connection: Any) -> dict[str, str]:
    """All are passed on. Whoever uses the connection refuses those that it cannot honour."""
    options = dict(connection.settings_dict["OPTIONS"])
    if isinstance(tls := options.get("ssl"), Mapping):
        del options["ssl"]
        options |= {_TLS_NAMES.get(name, f"ssl_{name}"): value for name, value in tls.items()}
        if tls.get("ca") and _uses_mysqlclient(connection):
            options.setdefault("ssl_mode", "VERIFY_CA")  # Unlike PyMySQL, it checks no host name.
        elif tls and not tls.get("ca"):
            options.setdefault("ssl_mode", "REQUIRED")
    if isinstance(level := options.get("isolation_level"), int):
        from django.db.backends.postgresql.psycopg_any import IsolationLevel

        options["isolation_level"] = IsolationLevel(level).name
    return {
        name: str(value)
        for name, value in options.items()
        if name not in _DJANGOS_OWN and value is not None
    }


def _uses_mysqlclient(connection: Any) -> bool:
    return hasattr(connection, "Database") and connection.Database.__name__ == "MySQLdb"
