"""`consume --no-ack`: a receiver that only looks at the queue."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, islice

from bridge.headers import CRASHES
from bridge.transports.base import Delivery, Receiver, Transport


class LookingReceiver(Receiver):
    """Yields each message that was ready when it began, once, and changes nothing."""

    renew_interval = 60.0

    def __init__(self, transport: Transport, queue: str) -> None:
        self._transport = transport
        self._queue = queue
        self._listing = ExitStack()
        self._messages: Iterator[Delivery] | None = None

    def receive(self, limit: int, timeout: float) -> list[Delivery]:
        if self._messages is None:
            listing = self._listing.enter_context(self._transport.browse(self._queue))
            self._messages = (found for found in listing.messages if found.state == "ready")
        deliveries = [_unsuspected(found) for found in islice(self._messages, limit)]
        if limit and not deliveries:
            time.sleep(timeout)
        return deliveries

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        pass

    def release(self, deliveries: Sequence[Delivery]) -> None:
        self._messages = chain(list(deliveries), self._messages or ())

    def renew(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        return []

    def record_crash(self, delivery: Delivery) -> Delivery | None:
        return delivery

    def close(self) -> None:
        self._listing.close()


def _unsuspected(delivery: Delivery) -> Delivery:
    headers = {name: value for name, value in delivery.headers.items() if name != CRASHES}
    return replace(delivery, headers=headers, redelivered=False)
