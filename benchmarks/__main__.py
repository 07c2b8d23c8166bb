"""`make bench ARGS="rabbitmq --suite peers"`. The cases of a suite take turns; medians count."""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import cases, importing, publishing
from tests.support.servers import SERVERS

EMBEDDED = {"sqlite": "sqlite:///{}/broker.db", "filesystem": "filesystem://{}/queues"}
SUITES = {
    "peers": {"Dramatiq, msg/s": cases.dramatiq_consume, "consume, msg/s": cases.consume},
    "backlog": {
        "consume 20,000, msg/s": cases.consume,
        "consume 200,000, msg/s": partial(cases.consume, count=200_000),
    },
    "handlers": {
        "plain, msg/s": cases.consume,
        "async, msg/s": partial(cases.consume, handler="coroutine"),
        "batch, msg/s": partial(cases.consume, handler="batch"),
    },
    "send": {
        "dispatch, msg/s": cases.dispatch,
        "dispatch_many, msg/s": cases.dispatch_many,
        "500 dispatch_async at once, msg/s": cases.dispatch_async,
    },
    "publish": {
        "SELECT and pipelined SET, rows/s": publishing.select_and_set,
        "UPDATE to Redis, rows/s": publishing.bulk_update,
    },
    "publish-memory": {
        "after 20,000 rows, MiB": partial(
            publishing.bulk_update, count=20_000, measure_memory=True
        ),
        "after 200,000 rows, MiB": partial(
            publishing.bulk_update, count=200_000, measure_memory=True
        ),
    },
    "publish-latency": {"commit to Redis, p95 ms": publishing.latency},
    "triggers": {
        f"{rows} a commit, {'with' if on else 'no'} triggers, us/row": partial(
            publishing.writing, with_triggers=on, rows_at_once=rows
        )
        for rows in (1, 50_000)
        for on in (False, True)
    },
    "import": {
        "csv.reader and executemany, rows/s": importing.executemany,
        "direct, rows/s": importing.command,
        "queued, rows/s": partial(importing.command, transport="rows"),
    },
    "import-memory": {
        f"1,000,000 rows {title}, peak MiB": partial(
            importing.command, count=1_000_000, transport=transport, measure_memory=True
        )
        for title, transport in (("direct", None), ("queued", "rows"))
    },
    "slow": {
        "40 x 1 s on 4 workers, s": partial(
            cases.seconds_for_slow_handlers, count=40, handler="sleeps", workers=4
        ),
        "500 x 1 s async at once, s": partial(
            cases.seconds_for_slow_handlers, count=500, handler="awaits", concurrency=500
        ),
    },
}
DATABASES = ("sqlite", "postgresql", "mysql")
ONLY_ON = {"peers": ("rabbitmq", "rabbitmq4")}
ONLY_ON |= {suite: DATABASES for suite in SUITES if suite.startswith(("publish", "trig", "import"))}


def run_suite(broker, suite, rounds):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if broker in EMBEDDED:
            dsn = EMBEDDED[broker].format(folder)
        else:
            dsn = stack.enter_context(SERVERS[broker]()).dsn
        figures = {title: [] for title in SUITES[suite]}
        for _ in range(rounds):
            for title, case in SUITES[suite].items():
                figures[title].append(case(cases.Run(dsn, folder)))
    first = statistics.median(next(iter(figures.values())))
    for title, values in figures.items():
        median = statistics.median(values)
        ratio = "" if suite == "slow" else f"{median / first:6.2f}x"
        print(f"{broker:<11} {title:<40} {median:>10,.1f} {ratio}", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("brokers", nargs="*", help=", ".join([*EMBEDDED, *SERVERS]))
parser.add_argument("--suite", choices=SUITES, action="append")
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()
for suite in arguments.suite or SUITES:
    for broker in arguments.brokers or [*EMBEDDED, *SERVERS]:
        if broker in ONLY_ON.get(suite, [broker]):
            run_suite(broker, suite, arguments.rounds)
