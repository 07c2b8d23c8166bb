"""A transport in memory that takes the place of a configured one."""

import json
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from bridge.routing.topics import Binding
from bridge.transports.base import Packet, Transport
from bridge.transports.in_memory import InMemoryBroker, InMemoryTransport, broker_has_priorities
from bridge.transports.storing import Placement


class Departure(NamedTuple):
    transport_name: str
    packet: Packet
    is_rolled_back: Callable[[], bool]


class StandIn(InMemoryTransport):
    """It has the exchange and queues of the real one, and notes what is sent."""

    _takes_headers_exchange = True

    def __init__(
        self,
        real: Transport,
        broker: InMemoryBroker,
        name: str,
        departures: list[Departure],
        joins_any_database: bool,
    ) -> None:
        """A test often brings a database of its own, which is not the configured one."""
        self._real, self._joins_any_database = real, joins_any_database
        self._attach(real.address, real.topology, broker)
        self._name = name
        self._departures = departures
        self.is_sql = real.is_sql
        self.has_priorities = broker_has_priorities(real)
        self._held: list[tuple[list[Placement], Callable[[], bool]]] = []

    def send(self, packets: Sequence[Packet]) -> list[Packet]:
        unrouted = super().send(packets)
        self._departures += [Departure(self._name, it, lambda: False) for it in packets]
        return unrouted

    def place(
        self, packets: Sequence[Packet], *readers: Any
    ) -> tuple[list[Placement], list[Packet]]:
        if self.topology.exchange_type != "headers":
            return super().place(packets, *readers)
        bound = [(queue, json.loads(arguments)) for queue, arguments in self._read_bindings()]
        placements = [(it.queue, it) for it in packets if it.queue] + [
            (queue, packet)
            for packet in packets
            for queue, arguments in bound
            if packet.queue is None and _has_headers(packet, arguments)
        ]
        placed = {packet for _, packet in placements}
        return placements, [packet for packet in packets if packet not in placed]

    def _bind(self, bindings: Collection[Binding]) -> None:
        if self.topology.exchange_type == "headers":
            queues = self.topology.queues.items()
            bindings = [(name, json.dumps(it.binding_arguments)) for name, it in queues]
        super()._bind(bindings)

    def can_join(self, database_url: Any) -> bool:
        return self.is_sql if self._joins_any_database else self._real.can_join(database_url)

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


def _has_headers(packet: Packet, arguments: dict[str, Any]) -> bool:
    wanted = [(name, value) for name, value in arguments.items() if not name.startswith("x-")]
    enough = any if str(arguments.get("x-match")).startswith("any") else all
    return enough(packet.headers.get(name) == value for name, value in wanted)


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
