"""The event that every contender handles, and the stopwatch in its handler."""

import os
import sys
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

from bridge import NamedMessage


@dataclass(frozen=True)
class OrderPlaced(NamedMessage):
    """About 290 bytes of JSON."""

    message_name = "shop.order.placed"

    order_id: int
    customer_id: UUID
    email: str
    total: Decimal
    paid: bool
    placed_at: datetime
    tags: list[str]
    note: str


def orders(count):
    customer, now = UUID(int=7), datetime.now(UTC)
    note = "Please leave the parcel with the neighbour on the second floor."
    for number in range(count):
        total, tags = Decimal("149.90"), ["gift", "express"]
        yield OrderPlaced(number, customer, "buyer@example.com", total, True, now, tags, note)


class Stopwatch:
    """Prints the seconds from the first message to the last, once it has seen every one."""

    def __init__(self):
        self.missing = set(range(int(os.environ.get("BENCH_COUNT", "0"))))
        self.started = None

    def note(self, order):
        self.started = self.started or time.perf_counter()
        self.missing.discard(order.order_id)
        if not self.missing:
            # Dramatiq turns sys.stdout into its log.
            print(time.perf_counter() - self.started, file=sys.__stdout__, flush=True)


stopwatch = Stopwatch()
