"""Declares a transport's exchanges, queues and bindings."""

import json
from collections.abc import Mapping
from typing import Any

from amqp import spec
from amqp.exceptions import NotFound

from bridge.transports import topology as limits
from bridge.transports.amqp.link import Link, Publication
from bridge.transports.amqp.messages import Outbound
from bridge.transports.topology import Topology

QUORUM = {"x-queue-type": "quorum"}


class Declarations:
    """Each `ensure_` method asks the broker once for each connection."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self.uses_quorum = any(
            queue.arguments.get("x-queue-type") == "quorum" for queue in topology.queues.values()
        )
        #: Has the bindings of the exchange, and keeps the delayed messages that match none.
        #: The exchange itself cannot: Symfony would refuse one with an alternate exchange.
        self.twin = f"{topology.exchange}.delayed" if topology.is_selective else None

    def ensure_main(self, link: Link) -> None:
        if "main" in link.declared:
            return
        topology = self._topology
        if topology.exchange:
            arguments = topology.exchange_options.arguments
            declare_exchange(link, topology.exchange, topology.exchange_type, arguments)
        if self.twin:
            arguments = {"alternate-exchange": topology.unrouted_queue}
            declare_exchange(link, self.twin, topology.exchange_type, arguments)
        for name, queue in topology.queues.items():
            declare_queue(link, name, queue.arguments)
            if self.twin:
                self._remember_bindings(link, name, forget_others=False)
            for key, arguments in map(json.loads, self._bindings_of(name)):
                for exchange in filter(None, (topology.exchange, self.twin)):
                    link.admin.queue_bind(name, exchange, key, arguments=arguments)
        link.declared.add("main")

    def ensure_side_queue(self, link: Link, name: str) -> None:
        """A queue of our own making, such as an error queue. One that exists is taken as it is."""
        if name in link.declared or name in self._topology.queues:
            return
        if ready_count(link, name) is None:
            arguments = replicated(link) if self.uses_quorum else {}
            if name == self._topology.unrouted_queue:
                arguments["x-max-length"] = limits.MAX_UNROUTED
            declare_queue(link, name, arguments)
        link.declared.add(name)

    def ensure_unrouted_catch(self, link: Link) -> None:
        if "catch" not in link.declared:
            name = self._topology.unrouted_queue
            self.ensure_side_queue(link, name)
            declare_exchange(link, name, "fanout")
            link.admin.queue_bind(name, name)
            link.declared.add("catch")

    def prune(self, link: Link) -> list[tuple[str, str]]:
        if not self.twin:
            return []
        return [
            (queue, key)
            for queue in self._topology.queues
            for key in self._remember_bindings(link, queue, forget_others=True)
        ]

    def _bindings_of(self, name: str) -> set[str]:
        arguments = self._topology.queues[name].binding_arguments
        keys = [key for queue, key in self._topology.bindings if queue == name]
        return {json.dumps([key, arguments], sort_keys=True) for key in keys}

    def _remember_bindings(self, link: Link, queue: str, *, forget_others: bool) -> list[str]:
        """AMQP cannot list bindings, so those that we made are noted in a queue of their own."""
        ledger = f"{queue}.bindings"
        self.ensure_side_queue(link, ledger)
        notes = []
        while found := link.fetch(ledger, 1):
            notes += found
        noted = {
            line for note in notes for line in (note.message.body or b"").decode().splitlines()
        }
        wanted, removed = self._bindings_of(queue), []
        if forget_others:
            for key, arguments in map(json.loads, sorted(noted - wanted)):
                for exchange in (self._topology.exchange, self.twin):
                    link.admin.queue_unbind(queue, exchange, key, arguments=arguments)
                removed.append(key or json.dumps(arguments))
        else:
            wanted |= noted
        if len(notes) == 1 and wanted == noted:
            # Under a memory alarm, publishing would block the very worker that could end it.
            link.requeue([notes[0].tag])
            return removed
        note = Outbound("\n".join(sorted(wanted)).encode(), delivery_mode=2)
        publication = Publication("", ledger, note)
        link.publish(publication)
        link.confirm([publication], may_be_new=self.uses_quorum)
        link.ack([note.tag for note in notes])
        return removed


def suspects_queue(queue: str) -> str:
    """Holds a suspect, with its raised count, while it runs."""
    return f"{queue}.suspects"


def replicated(link: Link) -> dict[str, Any]:
    """RabbitMQ 4 drops a message from a quorum queue after 20 deliveries, unless told not to."""
    return QUORUM | ({"x-delivery-limit": -1} if link.major_version >= 4 else {})


def declare_exchange(
    link: Link, name: str, kind: str, arguments: Mapping[str, Any] | None = None
) -> None:
    link.admin.exchange_declare(name, kind, durable=True, auto_delete=False, arguments=arguments)


def declare_queue(link: Link, name: str, arguments: Mapping[str, Any]) -> None:
    link.admin.queue_declare(name, durable=True, auto_delete=False, arguments=_typed(arguments))


def ready_count(link: Link, queue: str) -> int | None:
    """None if there is no such queue."""
    try:
        return int(link.admin.queue_declare(queue, passive=True).message_count)
    except NotFound as error:
        # The same code stands for a queue whose node is down, and that one is not empty.
        if error.method_sig != spec.Queue.Declare or "no queue" not in str(error):
            raise
        return None


def _typed(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A DSN or an environment variable gives numbers as text, which RabbitMQ refuses."""
    numeric = ("-ttl", "-expires", "-length", "-bytes", "-priority", "-limit", "-timeout", "-size")
    return {
        name: int(value) if name.endswith(numeric) and str(value).lstrip("-").isdigit() else value
        for name, value in arguments.items()
    }
