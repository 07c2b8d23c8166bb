"""The event that every contender handles, and the stopwatch in its handler."""

import atexit
import json
import os
import sys
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

from pydantic import TypeAdapter

from bridge import NamedMessage

DSN, QUEUE = os.environ.get("BENCH_DSN"), os.environ.get("BENCH_QUEUE")
COUNT = int(os.environ.get("BENCH_COUNT", "0"))
NOTE = "Please leave the parcel with the neighbour on the second floor."


class Event(NamedMessage):
    pass


@dataclass(frozen=True)
class OrderPlaced(Event):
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


adapter = TypeAdapter(OrderPlaced)


def orders(count, note=NOTE):
    customer, now = UUID(int=7), datetime.now(UTC)
    for number in range(count):
        total, tags = Decimal("149.90"), ["gift", "express"]
        yield OrderPlaced(number, customer, "buyer@example.com", total, True, now, tags, note)


def chunks(items, size=500):
    items = list(items)
    return [items[first : first + size] for first in range(0, len(items), size)]


class Stopwatch:
    """Prints the ids that it saw, and when: once it has all of them, or else at exit."""

    def __init__(self):
        self.seen = set()
        self.first = self.last = None
        if DSN:
            atexit.register(self.report)

    def note(self, order):
        self.last = time.monotonic()
        self.first = self.first or self.last
        self.seen.add(order.order_id)
        if len(self.seen) == COUNT:
            self.report()

    def report(self):
        if self.seen:
            # Dramatiq turns sys.stdout into its log.
            print(
                json.dumps([self.first, self.last, [*self.seen]]), file=sys.__stdout__, flush=True
            )
            self.seen = set()


stopwatch = Stopwatch()
