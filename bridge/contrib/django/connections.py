"""Django's database connections, as a worker and as the SQL transport need them."""

from pathlib import Path
from typing import Any

from asgiref.sync import sync_to_async
from django.db import connections, reset_queries
from sqlalchemy import URL

from bridge.awaiting import is_on_loop, wait_for
from bridge.envelope import Envelope
from bridge.middleware.base import CallNext
from bridge.stamps import ReceivedStamp

_PASSED_ON = ("sslmode", "sslrootcert", "sslcert", "sslkey", "options", "service", "passfile")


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
    query = {name: str(value) for name, value in config["OPTIONS"].items() if name in _PASSED_ON}
    if host and host.startswith("/"):
        query["host" if vendor == "postgresql" else "unix_socket"], host = host, None
    login = config["USER"] or None, config["PASSWORD"] or None
    return URL.create(vendor, *login, host, int(config["PORT"] or 0) or None, config["NAME"], query)
