"""Declares a transport's exchanges, queues and bindings."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import product

from amqp.exceptions import AccessRefused

from bridge.transports.amqp import inlets
from bridge.transports.amqp.ledger import Ledger
from bridge.transports.amqp.link import Link
from bridge.transports.amqp.queues import (
    QUEUE_TYPE,
    Arguments,
    Queue,
    QueueMaker,
    declare_exchange,
    difference,
    difference_from_classic,
    ready_count,
    replicated,
)
from bridge.transports.topology import Topology, error_queue


class Declarations:
    """Each `ensure_` method declares its queues once for each connection."""

    def __init__(
        self, topology: Topology, symfonys_exchange: str | None, *, peer_is_symfony: bool
    ) -> None:
        """Without an exchange of our own, Symfony's default queue still listens on Symfony's."""
        self._topology = topology
        self._exchange = topology.exchange or symfonys_exchange
        # PHP would bind a queue that it shares directly, beside the inlet.
        self._with_inlets = [
            name
            for name, queue in topology.queues.items()
            if topology.exchange and not peer_is_symfony and inlets.may_reject(queue.arguments)
        ]
        self.queue_maker = QueueMaker()
        #: Has the bindings of the exchange, and keeps the delayed messages that match none.
        #: The exchange itself cannot: Symfony would refuse one with an alternate exchange.
        self.twin = f"{topology.exchange}.delayed" if topology.exchange else None
        self._exchanges = [name for name in (self._exchange, self.twin) if name]
        self._ledgers = {
            name: Ledger(name, self._keys_of(name), queue.binding_arguments)
            for name, queue in topology.queues.items()
            if topology.is_selective
        }
        self._unrouted_store: str | None = None

    @property
    def uses_quorum(self) -> bool:
        return any(
            queue.arguments.get(QUEUE_TYPE) == "quorum" or self.queue_maker.is_quorum(name)
            for name, queue in self._topology.queues.items()
        )

    def ensure_main(self, link: Link, *, insists: bool = False) -> None:
        """If it insists, it also makes the bindings that a later deploy has pruned."""
        if "main" in link.declared:
            return
        own = self._topology.queues
        side = [ledger.name for ledger in self._ledgers.values()]
        if self.uses_quorum:
            # These would each need a wait of their own later.
            side += [*map(suspects_queue, own), *map(error_queue, own)]
        queues = [Queue(name, queue.arguments) for name, queue in own.items()]
        queues += map(inlets.waiting_room, self._with_inlets)
        self.queue_maker.declare(link, [*queues, *self._side_queues(link, side)])
        self._declare_exchanges(link)
        for name in own:
            ledger = self._ledgers.get(name)
            keys = ledger.record(link, insists=insists) if ledger else self._keys_of(name)
            self._bind(link, name, keys)
            if self.twin and name not in self._with_inlets:
                link.admin.exchange_delete(inlets.inlet_of(name))
        link.declared.update(["main", *map(_declared_queue, side)])

    def restore_bindings(self, link: Link, queue: str) -> None:
        """RabbitMQ tells a consumer when its queue is deleted, but not when a binding is."""
        ledger = self._ledgers.get(queue)
        if queue in self._topology.queues and not (ledger and ledger.is_superseded(link)):
            self._declare_exchanges(link)
            self._bind(link, queue, self._keys_of(queue))

    def ensure_side_queue(self, link: Link, name: str) -> None:
        """A queue of our own making, such as an error queue. One that exists is taken as it is."""
        if _declared_queue(name) not in link.declared and name not in self._topology.queues:
            self.queue_maker.declare(link, self._side_queues(link, [name]))
            link.declared.add(_declared_queue(name))

    def ensure_unrouted(self, link: Link) -> None:
        """The queue for unrouted messages, and the exchange through which the twin fills it."""
        name = self._topology.unrouted_queue
        declare_exchange(link, name, "fanout")
        if "unrouted" not in link.declared:
            self.ensure_side_queue(link, name)
            is_capped = "x-max-length" in difference(link, name, self._side_arguments(link))
            self._unrouted_store = overflow_queue(name) if is_capped else name
            self.ensure_side_queue(link, self._unrouted_store)
            link.declared.add("unrouted")
        # Every time, so that a deleted queue is noticed.
        link.admin.queue_bind(self._unrouted_store, name)
        if self._unrouted_store != name:
            link.admin.queue_unbind(name, name)

    def unrouted_store(self, link: Link) -> str:
        """Where further unrouted messages go."""
        if self._unrouted_store is None:
            name = self._topology.unrouted_queue
            has_overflow = ready_count(link, overflow_queue(name)) is not None
            self._unrouted_store = overflow_queue(name) if has_overflow else name
        return self._unrouted_store

    def is_classic(self, link: Link, name: str) -> bool:
        """Whether an existing queue surely is. A user who may not declare it cannot find out."""
        own = self._topology.queues.get(name)
        arguments = own.arguments if own else {}
        if QUEUE_TYPE in arguments:
            return bool(arguments[QUEUE_TYPE] == "classic")
        with suppress(AccessRefused):
            return not difference_from_classic(link, name, arguments)
        return False

    def prune(self, link: Link) -> list[tuple[str, str]]:
        removed = []
        for queue, ledger in self._ledgers.items():
            self.ensure_side_queue(link, ledger.name)
            keys = ledger.prune(link, partial(self._unbind, link, queue))
            removed += [(queue, key) for key in keys]
        return removed

    def _side_queues(self, link: Link, names: Iterable[str]) -> list[Queue]:
        arguments = self._side_arguments(link)
        return [Queue(name, arguments, may_differ=True) for name in names]

    def _side_arguments(self, link: Link) -> Arguments:
        return replicated(link) if self.uses_quorum else {}

    def _declare_exchanges(self, link: Link) -> None:
        topology = self._topology
        if self._exchange:
            arguments = topology.exchange_options.arguments
            declare_exchange(link, self._exchange, topology.exchange_type, arguments)
        if self.twin:
            arguments = {"alternate-exchange": topology.unrouted_queue}
            declare_exchange(link, self.twin, topology.exchange_type, arguments)

    def _bind(self, link: Link, queue: str, keys: list[str]) -> None:
        arguments = self._topology.queues[queue].binding_arguments
        has_inlet = queue in self._with_inlets
        if has_inlet:
            inlets.connect_inlet(link, queue, str(self._exchange))
        for key, exchange in product(keys, self._exchanges):
            if has_inlet:
                link.admin.exchange_bind(inlets.inlet_of(queue), exchange, key, arguments=arguments)
                link.admin.queue_unbind(queue, exchange, key, arguments=arguments)
            else:
                link.admin.queue_bind(queue, exchange, key, arguments=arguments)

    def _unbind(self, link: Link, queue: str, key: str, arguments: Arguments) -> None:
        for exchange in self._exchanges:
            link.admin.queue_unbind(queue, exchange, key, arguments=arguments)
            if queue in self._with_inlets:
                inlet = inlets.inlet_of(queue)
                link.admin.exchange_unbind(inlet, exchange, key, arguments=arguments)

    def _keys_of(self, queue: str) -> list[str]:
        return self._topology.queues[queue].binding_keys or [""]


def suspects_queue(queue: str) -> str:
    """Holds a suspect, with its raised count, while it runs."""
    return f"{queue}.suspects"


def overflow_queue(unrouted_queue: str) -> str:
    """Continues a queue that was declared with `x-max-length`, which nothing can take back."""
    return f"{unrouted_queue}.more"


def _declared_queue(name: str) -> object:
    return "queue", name
