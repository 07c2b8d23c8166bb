import asyncio
import time

from benchmarks.workload import OrderPlaced, stopwatch
from bridge import handler


def plain(order: OrderPlaced):
    stopwatch.note(order)


async def coroutine(order: OrderPlaced):
    stopwatch.note(order)


@handler(batch_size=500)
def batch(orders: list[OrderPlaced]):
    for order in orders:
        stopwatch.note(order)


def sleeps(order: OrderPlaced):
    started = time.time()
    time.sleep(1)
    print(started, time.time(), flush=True)


async def awaits(order: OrderPlaced):
    started = time.time()
    await asyncio.sleep(1)
    print(started, time.time(), flush=True)
