"""Declares a transport's exchanges, queues and bindings."""

from collections.abc import Iterable

from bridge.transports.amqp.ledger import Ledger
from bridge.transports.amqp.link import Link
from bridge.transports.amqp.queues import (
    QUEUE_TYPE,
    Arguments,
    Queue,
    QueueMaker,
    declare_exchange,
    difference,
    ready_count,
    replicated,
)
from bridge.transports.topology import Topology, error_queue


class Declarations:
    """Each `ensure_` method asks the broker once for each connection."""

    def __init__(self, topology: Topology, symfonys_exchange: str | None) -> None:
        """Without an exchange of our own, queues still listen on the one that Symfony sends to."""
        self._topology = topology
        self._exchange = topology.exchange or symfonys_exchange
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

    def ensure_main(self, link: Link) -> None:
        if "main" in link.declared:
            return
        own = self._topology.queues
        side = [ledger.name for ledger in self._ledgers.values()]
        if self.uses_quorum:
            # These would each need a wait of their own later.
            side += [*map(suspects_queue, own), *map(error_queue, own)]
        queues = [Queue(name, queue.arguments) for name, queue in own.items()]
        self.queue_maker.declare(link, [*queues, *self._side_queues(link, side)])
        self._declare_exchanges(link)
        for name in own:
            if name in self._ledgers:
                self._ledgers[name].record(link)
            self._bind(link, name)
        link.declared.update(["main", *map(_declared_queue, side)])

    def restore_bindings(self, link: Link, queue: str) -> None:
        """RabbitMQ tells a consumer when its queue is deleted, but not when a binding is."""
        ledger = self._ledgers.get(queue)
        if queue in self._topology.queues and not (ledger and ledger.is_superseded(link)):
            self._declare_exchanges(link)
            self._bind(link, queue)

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

    def prune(self, link: Link) -> list[tuple[str, str]]:
        removed = []
        for queue, ledger in self._ledgers.items():
            self.ensure_side_queue(link, ledger.name)
            removed += [(queue, key) for key in ledger.prune(link, queue, self._exchanges)]
        return removed

    def _side_queues(self, link: Link, names: Iterable[str]) -> list[Queue]:
        return [Queue(name, self._side_arguments(link), may_differ=True) for name in names]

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

    def _bind(self, link: Link, queue: str) -> None:
        arguments = self._topology.queues[queue].binding_arguments
        for key in self._keys_of(queue):
            for exchange in self._exchanges:
                link.admin.queue_bind(queue, exchange, key, arguments=arguments)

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
