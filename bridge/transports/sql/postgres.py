"""The two things that we need from psycopg itself: deadlines, and LISTEN."""

import time
from contextlib import suppress
from typing import Any

import psycopg
from psycopg import sql
from sqlalchemy import URL


def connection_class(timeout: float) -> type[psycopg.Connection[Any]]:
    """A connection that gives up on a server which accepts a request and never answers."""

    class LimitedConnection(psycopg.Connection[Any]):
        def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
            return super().wait(self._until(time.monotonic() + timeout, gen), *args, **kwargs)

        def _until(self, deadline: float, steps: Any) -> Any:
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

    return LimitedConnection


class Listener:
    """Waits for NOTIFY on a connection of its own."""

    def __init__(self, url: URL, channel: str, timeout: float) -> None:
        self._url = url.set(drivername="postgresql").render_as_string(hide_password=False)
        self._channel = channel
        self._timeout = timeout
        self._connection: psycopg.Connection[Any] | None = None

    def wait(self, queue: str, timeout: float) -> None:
        try:
            if self._connection is None:
                # The caller polls again first, for what was sent before we listened.
                self._listen()
                return
            deadline = time.monotonic() + timeout
            while (left := deadline - time.monotonic()) > 0:
                notices = list(self._connection.notifies(timeout=left, stop_after=1))
                if any(notice.payload == queue for notice in notices):
                    return
        except psycopg.Error:
            # Polling finds every row anyway, and reports an outage.
            self.close()
            time.sleep(timeout)

    def _listen(self) -> None:
        self._connection = connection_class(self._timeout + 1).connect(
            self._url, autocommit=True, connect_timeout=int(self._timeout) + 1
        )
        self._connection.execute(sql.SQL("LISTEN {}").format(sql.Identifier(self._channel)))

    def discard_notices(self) -> None:
        """A busy worker must read them too, or the server's queue of notices fills up."""
        if self._connection is not None:
            try:
                list(self._connection.notifies(timeout=0))
            except psycopg.Error:
                self.close()

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None
