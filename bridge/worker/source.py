"""A transport as a worker sees it."""

from dataclasses import dataclass
from functools import cached_property

from bridge.routing.sender import Sender
from bridge.transports.base import Transport
from bridge.transports.topology import error_queue
from bridge.worker.rate_limit import Rate
from bridge.worker.retry import RetryStrategy


@dataclass(eq=False)
class Source:
    sender: Sender
    retry_strategy: RetryStrategy
    failure_sender: Sender | None = None
    ignores_unknown: bool = False
    rate: Rate | None = None
    #: It holds messages for other transports, which a worker forwards without decoding.
    is_outbox: bool = False
    #: It is a failure transport.
    holds_failures: bool = False

    @cached_property
    def name(self) -> str:
        return self.sender.name

    @cached_property
    def transport(self) -> Transport:
        return self.sender.transport

    @property
    def queues(self) -> list[str]:
        return list(self.transport.topology.queues)

    def parking_places(self, queue: str) -> list[tuple[Sender, str]]:
        """Where a queue's failures go. A later place takes what an earlier one rejects."""
        places = [(self.sender, error_queue(queue))]
        if self.failure_sender:
            failure_queue = next(iter(self.failure_sender.transport.topology.queues))
            places.insert(0, (self.failure_sender, failure_queue))
        return places
