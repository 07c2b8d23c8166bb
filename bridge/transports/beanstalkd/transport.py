"""Sending to, counting and listing tubes."""

import re
import socket
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from math import ceil
from typing import Any, TypeVar

from greenstalk import Client, Error, NotFoundError

from bridge.errors import ConfigError, TransportError
from bridge.routing.topics import Binding
from bridge.transports.base import Counts, Listing, Packet, Receiver, TransportContext
from bridge.transports.beanstalkd import bindings, jobs
from bridge.transports.beanstalkd.receiver import BeanstalkdReceiver
from bridge.transports.drivers import Pool, Translating
from bridge.transports.dsn import Dsn, join_host
from bridge.transports.options import BeanstalkdOptions
from bridge.transports.storing import Placement, StoringTransport
from bridge.transports.topology import Topology

Result = TypeVar("Result")

_TUBE = re.compile(r"(?!-)[A-Za-z0-9+/;.$_()-]+")
_SYMFONY_TTR = 90


class _Client(Client):  # type: ignore[type-arg]
    _tube = "default"

    def use(self, tube: str) -> None:
        if tube != self._tube:
            super().use(tube)
            self._tube = tube


class BeanstalkdTransport(StoringTransport):
    def __init__(self, dsn: Dsn, options: Mapping[str, Any], context: TransportContext) -> None:
        self._options = parsed = BeanstalkdOptions.combine(dsn.query, options, block=options)
        if len(dsn.hosts) > 1 or dsn.segments:
            raise ConfigError("A beanstalkd DSN has one host and no path. Use ?tube_name=NAME.")
        host, port = dsn.hosts[0] if dsn.hosts else ("localhost", None)
        self._server = (host, port or 11300)
        topology = Topology.of(parsed, parsed.tube_name or "default")
        super().__init__(f"beanstalkd://{join_host(*self._server)}", topology)
        for name in filter(None, (*topology.queues, topology.exchange)):
            if not _TUBE.fullmatch(name):
                problem = f"'{name}' is no tube name. Use letters, digits and - + / ; . $ _ ( )."
                raise ConfigError(problem, path=("options",))
        # A dead worker's jobs return at once, so by default PHP's workers get their usual time.
        lease = max(ceil(parsed.lease), 2) if "lease" in parsed.model_fields_set else _SYMFONY_TTR
        self.ttr = parsed.ttr or lease
        # greenstalk asserts on a reply that was cut off.
        self.translating = Translating(self.address, (OSError, Error, AssertionError))
        self._pool: Pool[Client[bytes]] = Pool()
        self._bindings_tube = f"{topology.exchange}.bindings"
        self._configured: set[Binding] = context.shared.setdefault(
            (self.address, topology.exchange), set()
        )
        if parsed.auto_setup:
            self._configured |= topology.bindings

    def connect(self, watch: str = "default") -> "Client[bytes]":
        connection = socket.create_connection(self._server, self._options.send_timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return _Client(connection, encoding=None, watch=watch)

    def place(
        self,
        packets: Sequence[Packet],
        read_version: Callable[[], object],
        read_bindings: Callable[[], Iterable[Binding]],
    ) -> tuple[list[Placement], list[Packet]]:
        """A server without -b forgets bindings, so those in the sender's own file always count."""
        return super().place(packets, read_version, lambda: {*read_bindings(), *self._configured})

    def receiver(self, queue: str) -> Receiver:
        return BeanstalkdReceiver(self, queue)

    def count(self, queue: str) -> Counts:
        def count(client: "Client[bytes]") -> Counts:
            try:
                stats: Any = client.stats_tube(queue)
            except NotFoundError:
                return Counts()
            return Counts(*(stats[f"current-jobs-{it}"] for it in ("ready", "delayed", "reserved")))

        return self._use(count)

    def age_of_oldest(self, queue: str) -> float:
        """Reserved jobs cannot be seen."""

        def age(client: "Client[bytes]") -> float:
            client.use(queue)
            try:
                stats: Any = client.stats_job(client.peek_ready())
            except NotFoundError:
                return 0
            return max(float(stats["age"] - stats["delay"]), 0)

        return self._use(age)

    @contextmanager
    def browse(self, queue: str) -> Iterator[Listing]:
        """Reserves the ready jobs, and releases them at the end. Delayed ones cannot be seen."""
        receiver = BeanstalkdReceiver(self, queue)
        try:
            yield Listing(receiver.take_all(self.count(queue).ready), receiver.ack)
        finally:
            with suppress(TransportError):
                receiver.release_all()
            receiver.close()

    def close(self) -> None:
        self._pool.close()

    def _use(self, work: Callable[["Client[bytes]"], Result]) -> Result:
        with self.translating:
            return self._pool.use(work, self.connect, time.monotonic() + self._options.send_timeout)

    def _create(self) -> None:
        """A tube exists as soon as it is named."""

    def _store(self, placements: Sequence[Placement]) -> None:
        def store(client: "Client[bytes]") -> None:
            for queue, packet in placements:
                client.use(queue)
                jobs.put(client, packet, self.ttr)

        self._use(store)

    def _bindings_version(self) -> object:
        return self._use(lambda it: bindings.peek(it, self._bindings_tube))[1]

    def _read_bindings(self) -> set[Binding]:
        return self._use(lambda client: bindings.read(client, self._bindings_tube))

    def _bind(self, added: Collection[Binding]) -> None:
        self._use(lambda it: bindings.change(it, self._bindings_tube, set(added).union))

    def _unbind(self, removed: Collection[Binding]) -> None:
        self._use(lambda it: bindings.change(it, self._bindings_tube, lambda b: b - set(removed)))
