import asyncio
import time

from benchmarks.workload import Event, stopwatch
from bridge import Envelope, UnrecoverableError, handler
from bridge.stamps import RedeliveryStamp


def plain(order: Event):
    stopwatch.note(order)


async def coroutine(order: Event):
    stopwatch.note(order)


@handler(batch_size=500)
def batch(orders: list[Event]):
    for order in orders:
        stopwatch.note(order)


def fails_once(order: Event, envelope: Envelope):
    stopwatch.first = stopwatch.first or time.monotonic()
    if not envelope.last(RedeliveryStamp):
        raise TimeoutError
    stopwatch.note(order)


def fails_now_and_then(order: Event, envelope: Envelope):
    if order.order_id % 10_000 == 0:
        raise UnrecoverableError("refused")
    if order.order_id % 200 == 0 and not envelope.last(RedeliveryStamp):
        raise TimeoutError


def refuses(order: Event):
    raise UnrecoverableError("refused")


def reports_its_delay(order: Event):
    print(time.monotonic() - float(order.note), flush=True)


def sleeps(order: Event):
    stopwatch.first = stopwatch.first or time.monotonic()
    time.sleep(1)
    stopwatch.note(order)


async def awaits(order: Event):
    stopwatch.first = stopwatch.first or time.monotonic()
    await asyncio.sleep(1)
    stopwatch.note(order)
