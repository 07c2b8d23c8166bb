"""Connections through psycopg."""

import time
from contextlib import suppress
from math import ceil
from typing import Any

import psycopg

from bridge.transports.fork_gate import between_forks
from bridge.transports.sql.connectors.base import Connector, at_most_the_timeout, statement_timeout

# Prepared statements would keep a plan made for an empty table, and break PgBouncer.
_ALWAYS = {"prepare_threshold": None, "client_encoding": "utf8"}


class _LimitedConnection(psycopg.Connection[Any]):
    """Gives up on a server which accepts a request and never answers."""

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        return super().wait(self._within(statement_timeout.get(), gen), *args, **kwargs)

    def _within(self, timeout: float, steps: Any) -> Any:
        deadline = time.monotonic() + timeout
        try:
            wanted = next(steps)
            while time.monotonic() < deadline:
                wanted = steps.send((yield wanted))
        except StopIteration as finished:
            return finished.value
        with suppress(psycopg.Error):  # Or the server would go on waiting for its lock.
            self.cancel_safe(timeout=1)
        self.pgconn.finish()
        raise psycopg.OperationalError(f"no answer within {timeout:g} s")


class PostgresConnector(Connector):
    def connect(self, driver: Any, arguments: dict[str, Any]) -> Any:
        connection = driver.connect(**arguments | _ALWAYS)
        _ignore_notifications(getattr(connection, "driver_connection", connection))
        return connection

    def connect_with_deadlines(self, driver: Any, arguments: dict[str, Any]) -> Any:
        return self.connect(_LimitedConnection, _with_connect_timeout(arguments))

    def connect_to_listen(self) -> Any:
        url = self.endpoint.url
        arguments: dict[str, Any] = url.translate_connect_args(username="user", database="dbname")
        arguments.update(url.query)
        arguments = _with_connect_timeout(arguments) | _ALWAYS
        with between_forks():
            return _LimitedConnection.connect(autocommit=True, **arguments)

    def sever(self, connection: Any) -> None:
        connection.pgconn.finish()


def _with_connect_timeout(arguments: dict[str, Any]) -> dict[str, Any]:
    seconds = at_most_the_timeout(arguments.get("connect_timeout"))
    return arguments | {"connect_timeout": ceil(seconds)}


def _ignore_notifications(connection: Any) -> None:
    """A pooler passes on those that others listen for, and psycopg would keep them for ever."""
    connection.add_notify_handler(lambda _: None)
