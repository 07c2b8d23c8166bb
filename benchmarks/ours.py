"""Our own cases, through the command and the public API. Each returns one figure."""

import asyncio
import random
import statistics
import time
from contextlib import ExitStack
from dataclasses import replace

import psutil

from benchmarks.run import peak_memory, require, seconds_reported
from benchmarks.workload import Event, chunks, orders
from bridge import Messenger


def consume(run, count=20_000, messages=orders, workers=1, flags=(), **settings):
    with run.messenger(**settings) as messenger:
        messenger.dispatch_many(messages(count))
    with ExitStack() as stack:
        flags = [*flags, "--until-empty"] if workers > 1 else flags
        started = [stack.enter_context(run.worker(*flags, count=count)) for _ in range(workers)]
        return count / seconds_reported(started, count)


def seconds_to_consume(run, count, **settings):
    return count / consume(run, count, **settings)


def consume_with_inbox(run, count=3000):
    buses = {"main": {"middleware": ["transaction"]}}
    return consume(run, count, work={"inbox": True}, connections={"default": run.dsn}, buses=buses)


def _send(run, count, send, messages=orders, **settings):
    first, *timed = messages(count + 1)
    with run.messenger(**settings) as messenger:
        send(messenger, [first])
        started = time.perf_counter()
        send(messenger, timed)
        seconds = time.perf_counter() - started
        require(messenger.transport("work").count(run.queue).ready, count + 1, "messages")
    return count / seconds


def dispatch_many(run, count=20_000, **settings):
    return _send(run, count, Messenger.dispatch_many, **settings)


def dispatch(run, count=3000, **settings):
    def one_by_one(messenger, messages):
        for message in messages:
            messenger.dispatch(message)

    return _send(run, count, one_by_one, **settings)


def dispatch_async(run, count=20_000):
    async def gather(bus, messages):
        for chunk in chunks(messages):
            await asyncio.gather(*map(bus.dispatch_async, chunk))

    return _send(run, count, lambda bus, messages: asyncio.run(gather(bus, messages)))


def in_process(run, count=300_000):
    handled = 0

    def handle(order: Event):
        nonlocal handled
        handled += 1

    messenger, (order,) = Messenger.from_dict({"messenger": {"subscribers": [handle]}}), orders(1)
    bus, started = messenger.bus(), time.perf_counter()
    for _ in range(count):
        bus.dispatch(order)
    seconds = time.perf_counter() - started
    require(handled, count, "messages handled")
    return count / seconds


def latency(run, samples=500):
    """Milliseconds from before `dispatch` to the handler, at the 99th percentile."""
    delays = []
    with run.messenger("reports_its_delay") as messenger, run.worker() as worker:
        for order in orders(samples + 10):
            messenger.dispatch(replace(order, note=str(time.monotonic())))
            delays.append(float(worker.stdout.readline()))
            time.sleep(random.uniform(0.002, 0.02) if order.order_id % 25 else random.random() / 2)
    return statistics.quantiles(delays[10:], n=100)[-1] * 1000


def relay(run, count=20_000):
    """From an SQLite outbox to the broker: the whole command, with its start-up."""
    outbox = {"outbox": f"sqlite:///{run.folder}/{run.queue}.db"}
    with run.messenger(work={"outbox": "outbox"}, transports=outbox) as messenger:
        messenger.dispatch_many(orders(count))
        seconds = run.seconds_of("consume", "outbox", "--until-empty")
        require(messenger.transport("work").count(run.queue).ready, count, "messages")
    return count / seconds


def on_failures(run, *command, count=20_000, left=0):
    """The whole command, with its start-up. Without one, the worker that parks them."""
    with run.messenger("refuses") as messenger:
        messenger.dispatch_many(orders(count))
        seconds = run.seconds_of("consume", "--until-empty")
        seconds = run.seconds_of(*command) if command else seconds
        parked = messenger.transport("work").count(f"{run.queue}.error").ready
        require(parked, count * left, "failures")
    return count / seconds


def memory_of_a_long_run(run, count):
    with run.messenger("fails_now_and_then") as messenger:
        messenger.dispatch_many(orders(count))
        with run.worker("--until-empty") as worker:
            peak = peak_memory(worker)
        transport = messenger.transport("work")
        require(transport.count(run.queue).ready, 0, "messages left")
        require(transport.count(f"{run.queue}.error").ready, count // 10_000, "failures")
    return peak


def idle(run, measure):
    with run.messenger("reports_its_delay") as messenger, run.worker() as worker:
        messenger.dispatch_many(orders(1, str(time.monotonic())))
        worker.stdout.readline()
        process = psutil.Process(worker.pid)
        process.cpu_percent(1)
        if measure == "cpu":
            return process.cpu_percent(10)
        return process.memory_info().rss / 2**20
