"""Each case takes a `Run` with an empty queue, and returns one figure."""

import asyncio
import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.workload import orders
from bridge import Messenger

ROOT = Path(__file__).parent.parent


class Run:
    def __init__(self, dsn, folder):
        self.dsn = dsn
        self.queue = f"bench{secrets.token_hex(4)}"
        self.config = folder / f"{self.queue}.yaml"

    def messenger(self, handler="plain"):
        transport = {"dsn": self.dsn, "options": {"queue_name": self.queue}}
        settings = {
            "subscribers": [f"benchmarks.handlers.{handler}"],
            "transports": {"work": transport},
            "routing": {"*": "work"},
        }
        self.config.write_text(json.dumps({"messenger": settings}))
        messenger = Messenger.from_yaml(self.config)
        messenger.setup_transports()
        return messenger

    @contextmanager
    def python(self, *arguments, count=0, **environment):
        environment |= {"BENCH_COUNT": str(count), "BENCH_DSN": self.dsn, "BENCH_QUEUE": self.queue}
        with subprocess.Popen(
            [sys.executable, "-m", *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as process:
            try:
                yield process
            finally:
                process.terminate()

    def worker(self, *flags, count=0):
        return self.python("bridge", "-c", self.config, "consume", *flags, count=count)


def consume(run, count=20_000, handler="plain"):
    with run.messenger(handler) as messenger:
        messenger.dispatch_many(orders(count))
    with run.worker(count=count) as worker:
        return count / float(worker.stdout.readline())


def dramatiq_consume(run, count=20_000):
    with run.python("benchmarks.dramatiq_app", count=count) as filler:
        filler.wait()
    command = ("dramatiq", "benchmarks.dramatiq_app", "--processes", 1, "--threads", 1)
    with run.python(*command, count=count, dramatiq_queue_prefetch="1000") as worker:
        return count / float(worker.stdout.readline())


def _sending_rate(run, count, send):
    messages = list(orders(count))
    with run.messenger() as messenger:
        started = time.perf_counter()
        send(messenger, messages)
        seconds = time.perf_counter() - started
        stored = messenger.transport("work").count(run.queue).ready
        if stored != count:
            raise RuntimeError(f"{stored} of {count} messages arrived")
    return count / seconds


def dispatch_many(run, count=20_000):
    return _sending_rate(run, count, Messenger.dispatch_many)


def dispatch(run, count=1000):
    return _sending_rate(run, count, lambda bus, messages: [*map(bus.dispatch, messages)])


def dispatch_async(run, count=10_000):
    async def gather(bus, messages):
        for first in range(0, count, 500):
            await asyncio.gather(*map(bus.dispatch_async, messages[first : first + 500]))

    return _sending_rate(run, count, lambda bus, messages: asyncio.run(gather(bus, messages)))


def seconds_for_slow_handlers(run, count, handler, workers=1, concurrency=1):
    """From the first handler's start to the last one's end."""
    with run.messenger(handler) as messenger:
        messenger.dispatch_many(orders(count))
    with ExitStack() as stack:
        flags = ("--until-empty", "--concurrency", concurrency)
        running = [stack.enter_context(run.worker(*flags)) for _ in range(workers)]
        times = [float(word) for worker in running for word in worker.stdout.read().split()]
    if len(times) != 2 * count:
        raise RuntimeError(f"{len(times) // 2} of {count} messages were handled")
    return max(times) - min(times)
