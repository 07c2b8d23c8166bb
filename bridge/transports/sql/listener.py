"""Wakes the idle receivers of all queues in a PostgreSQL database, over one connection."""

import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

from bridge.transports.sql.connectors import Connector

#: How soon a new channel is listened to, and how soon the connection closes after its last use.
_TURN_SECONDS = 0.25
_SECONDS_BETWEEN_ATTEMPTS = 1


class Topic(NamedTuple):
    """As Symfony announces a row: the channel is its table, and the payload is its queue."""

    channel: str
    payload: str


class Listener:
    """Only a shortcut: receivers also poll, which finds every row and reports an outage."""

    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._lock = threading.Lock()
        self._subscribers: dict[threading.Event, Topic] = {}
        self._is_running = False

    def subscribe(self, announced: threading.Event, topic: Topic) -> None:
        """Set the event whenever rows may have arrived. Subscribing twice changes nothing."""
        with self._lock:
            self._subscribers[announced] = topic
            if not self._is_running:
                thread = threading.Thread(target=self._run, name="sql-listener", daemon=True)
                with suppress(RuntimeError):  # No thread can start now. The next wait tries.
                    thread.start()
                    self._is_running = True

    def unsubscribe(self, announced: threading.Event) -> None:
        with self._lock:
            self._subscribers.pop(announced, None)

    def _run(self) -> None:
        import psycopg

        while self._is_needed():
            try:
                with self._connector.connect_to_listen() as connection:
                    self._listen(connection)
            except psycopg.Error:
                time.sleep(_SECONDS_BETWEEN_ATTEMPTS)

    def _is_needed(self) -> bool:
        with self._lock:
            self._is_running = bool(self._subscribers)
            return self._is_running

    def _listen(self, connection: Any) -> None:
        served: dict[threading.Event, Topic] = {}
        while subscribers := self._subscribers.copy():
            for newcomer in subscribers.keys() - served.keys():
                connection.execute(f'LISTEN "{subscribers[newcomer].channel}"')
                newcomer.set()  # It looks again, for what was sent before we listened.
            served = subscribers
            for notice in connection.notifies(timeout=_TURN_SECONDS):
                self._announce(Topic(notice.channel, notice.payload))

    def _announce(self, topic: Topic) -> None:
        for announced, wanted in self._subscribers.copy().items():
            if wanted == topic and not announced.is_set():
                announced.set()
