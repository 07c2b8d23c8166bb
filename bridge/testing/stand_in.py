"""A transport in memory that takes the place of a configured one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bridge.transports.base import Packet, Transport
from bridge.transports.in_memory import InMemoryBroker, InMemoryTransport
from bridge.transports.storing import Placement


class Departure(NamedTuple):
    transport_name: str
    packet: Packet
    is_rolled_back: Callable[[], bool]


class StandIn(InMemoryTransport):
    """It has the exchange and queues of the real one, and notes what is sent."""

    def __init__(
        self, real: Transport, broker: InMemoryBroker, name: str, departures: list[Departure]
    ) -> None:
        self._attach(real.address, real.topology, broker)
        self._name = name
        self._departures = departures
        # What stands in for an unset DSN may be a database too.
        self._is_sql = hasattr(real, "send_within") or isinstance(real, InMemoryTransport)
        self._held: list[tuple[list[Placement], Callable[[], bool]]] = []

    def send(self, packets: Sequence[Packet]) -> list[Packet]:
        unrouted = super().send(packets)
        self._departures += [Departure(self._name, it, lambda: False) for it in packets]
        return unrouted

    def can_join(self, database_url: Any) -> bool:
        """Any database will do, since a test often brings its own."""
        return self._is_sql

    def send_within(self, connection: Any, packets: Sequence[Packet]) -> list[Packet]:
        """Only a rollback undoes it: many tests run in a transaction that never commits."""
        is_django = hasattr(connection, "django")
        is_rolled_back = _watch_django(connection.django) if is_django else _Watch(connection)
        placements, unrouted = self.place(packets, self._bindings_version, self._read_bindings)
        self._held.append((placements, is_rolled_back))
        self._departures += [Departure(self._name, it, is_rolled_back) for it in packets]
        return unrouted

    def deliver_held(self) -> None:
        held, self._held = self._held, []
        for placements, is_rolled_back in held:
            if not is_rolled_back():
                self._store(placements)


class _Watch:
    """Whether what is written now on an SQLAlchemy connection has since been rolled back."""

    def __init__(self, connection: Any) -> None:
        from sqlalchemy import event

        self._outcome: str | None = None
        #: The savepoints that began after the write, and are still open.
        self._later_savepoints = 0
        for name in ("commit", "rollback", "savepoint", "release_savepoint", "rollback_savepoint"):
            event.listen(connection, name, lambda *_, name=name: self._note(name))

    def _note(self, name: str) -> None:
        if name == "savepoint":
            self._later_savepoints += 1
        elif name.endswith("savepoint") and self._later_savepoints:
            self._later_savepoints -= 1
        elif name != "release_savepoint":
            self._outcome = self._outcome or name

    def __call__(self) -> bool:
        return self._outcome not in (None, "commit")


def _watch_django(connection: Any) -> Callable[[], bool]:
    """Django forgets the commit hooks of what it rolls back."""
    commits: list[None] = []

    def hook() -> None:
        commits.append(None)

    connection.on_commit(hook)
    return lambda: not commits and not any(hook in entry for entry in connection.run_on_commit)
