"""Every suite: the brokers that it runs on, its unit, and its cases. The first is the reference."""

from functools import partial as case
from typing import NamedTuple

from benchmarks import floors, importing, ours, peers, publishing, shapes
from tests.support.servers import free_port

DATABASES = ["sqlite", "postgresql", "mysql"]
MAIN = ["rabbitmq", "redis", "postgresql", "sqlite"]
ALL = [*MAIN, "rabbitmq4", "mysql", "mongodb", "beanstalkd", "filesystem"]


class Suite(NamedTuple):
    brokers: list[str]
    cases: dict
    unit: str = "msg/s"


def against(broker, our_case, name, peer_case, floor=None):
    cases = {"ours": our_case, name: case(peer_case, peer=name.lower()), "floor": floor}
    return Suite([broker], {title: it for title, it in cases.items() if it})


def quorum(queue):
    return {"queues": {queue: {"arguments": {"x-queue-type": "quorum"}}}}


def bound(keys):
    def options(queue):
        queues = {queue: {"binding_keys": ["shop.#", *(f"other.{n}.*" for n in range(keys - 1))]}}
        return {"exchange": {"name": queue, "type": "topic"}, "queues": queues}

    return options


SHAPED = {"also": ["benchmarks.shapes"]}
SHAPES = {
    "the usual 290 B": {},
    "bridge format": {"work": {"serializer": "messenger.bridge.serializer"}},
    "100 B": {"messages": shapes.tiny, **SHAPED},
    "10 KB": {"messages": shapes.sized(10_000), "count": 3000},
    "1 MB": {"messages": shapes.sized(1_000_000), "count": 60},
    "20 nested lines": {"messages": shapes.nested, "count": 5000, **SHAPED},
    "marshmallow": {"messages": shapes.with_schema, "count": 5000, **SHAPED},
    "1,000 classes": {"messages": shapes.of_many_classes, **SHAPED},
    "1,000 bindings": {"options": bound(1000)},
}

#: These are in the chart.
PEERS = {
    "rabbitmq-consume": against(
        "rabbitmq", ours.consume, "Dramatiq", peers.consume, floors.amqp_consume
    ),
    "rabbitmq-consume-async": against(
        "rabbitmq", case(ours.consume, handler="coroutine"), "FastStream", peers.consume
    ),
    "rabbitmq-dispatch-many": against(
        "rabbitmq", ours.dispatch_many, "FastStream", peers.send, floors.amqp_dispatch_many
    ),
    "rabbitmq-dispatch-async": against("rabbitmq", ours.dispatch_async, "FastStream", peers.send),
    "redis-consume": against("redis", ours.consume, "Taskiq", peers.consume, floors.redis_consume),
    "redis-dispatch-many": against(
        "redis", ours.dispatch_many, "FastStream", peers.send, floors.redis_dispatch_many
    ),
    "postgresql-consume": against(
        "postgresql", ours.consume, "PgQueuer", peers.consume, floors.sql_consume
    ),
    "sqlite-consume": against("sqlite", ours.consume, "Huey", peers.consume, floors.sql_consume),
    "in-process": Suite(["memory"], {"ours": ours.in_process, "Symfony": peers.symfony_in_process}),
}

SUITES = PEERS | {
    "dispatch": Suite(ALL, {"ours": ours.dispatch, "floor": floors.dispatch}),
    "latency": Suite(MAIN[:3], {"dispatch to handler, p99": ours.latency}, "ms"),
    "send": Suite(ALL, {"dispatch_many": ours.dispatch_many, "500 at once": ours.dispatch_async}),
    "backlog": Suite(
        ALL, {f"{count:,}": case(ours.consume, count=count) for count in (20_000, 200_000)}
    ),
    "send-shapes": Suite(MAIN, {it: case(ours.dispatch_many, **SHAPES[it]) for it in SHAPES}),
    "consume-shapes": Suite(MAIN, {it: case(ours.consume, **SHAPES[it]) for it in SHAPES}),
    "bindings": Suite(
        ALL,
        {f"dispatch, {n:,}": case(ours.dispatch, count=1000, options=bound(n)) for n in (1, 1000)},
    ),
    "quorum": Suite(
        ["rabbitmq", "rabbitmq4"],
        {
            "consume": case(ours.consume, options=quorum),
            "dispatch_many": case(ours.dispatch_many, options=quorum),
        },
    ),
    "workers": Suite(
        MAIN,
        {
            "one": case(ours.consume, count=60_000),
            "two": case(ours.consume, count=60_000, workers=2),
            "8 threads": case(ours.consume, flags=["--concurrency=8"]),
            "100 tasks": case(ours.consume, handler="coroutine", flags=["--concurrency=100"]),
            "batch handler": case(ours.consume, handler="batch"),
            "each retried once": case(
                ours.consume,
                count=5000,
                handler="fails_once",
                work={"retry_strategy": {"delay": 1}},
            ),
            "relay": ours.relay,
            "with --metrics": lambda run: ours.consume(run, flags=[f"--metrics={free_port()}"]),
        },
    ),
    "inbox": Suite(DATABASES, {"consume": ours.consume_with_inbox}),
    "failed": Suite(
        MAIN,
        {
            "parking": case(ours.on_failures, left=1),
            "failed:show": lambda run: ours.on_failures(run, "failed:show", "--all", left=1),
            "failed:retry": lambda run: ours.on_failures(run, "failed:retry", "--all"),
            "failed:remove": lambda run: ours.on_failures(run, "failed:remove", "--all", "--force"),
        },
    ),
    "slow": Suite(
        ["rabbitmq", "sqlite"],
        {
            "40 x 1 s on 4 workers": case(
                ours.seconds_to_consume, count=40, handler="sleeps", workers=4
            ),
            "500 x 1 s, async": case(
                ours.seconds_to_consume, count=500, handler="awaits", flags=["--concurrency=500"]
            ),
        },
        "s",
    ),
    "help": Suite(["memory"], {"messenger --help": lambda run: run.seconds_of("--help")}, "s"),
    "idle-memory": Suite(["rabbitmq"], {"worker": case(ours.idle, measure="memory")}, "MiB"),
    "long-run-memory": Suite(
        MAIN,
        {f"{n:,} messages": case(ours.memory_of_a_long_run, count=n) for n in (100_000, 1_000_000)},
        "MiB",
    ),
    "idle-cpu": Suite(["rabbitmq"], {"worker": case(ours.idle, measure="cpu")}, "%"),
    "publish": Suite(
        DATABASES, {"ours": publishing.bulk_update, "floor": publishing.select_and_set}, "rows/s"
    ),
    "publish-memory": Suite(
        ["postgresql"],
        {
            f"{count:,} rows": case(publishing.bulk_update, count=count, measure_memory=True)
            for count in (20_000, 200_000)
        },
        "MiB",
    ),
    "publish-latency": Suite(DATABASES, {"commit to Redis, p95": publishing.latency}, "ms"),
    "triggers": Suite(
        DATABASES,
        {
            f"{rows:,} a commit, {'with' if on else 'no'} triggers": case(
                publishing.writing, with_triggers=on, rows_at_once=rows
            )
            for rows in (1, 50_000)
            for on in (False, True)
        },
        "us/row",
    ),
    "import": Suite(
        DATABASES,
        {
            "floor": importing.executemany,
            "direct": importing.command,
            "queued": case(importing.command, transport="rows"),
        },
        "rows/s",
    ),
    "import-memory": Suite(
        ["sqlite"],
        {
            title: case(importing.command, count=1_000_000, transport=name, measure_memory=True)
            for title, name in (("direct", None), ("queued", "rows"))
        },
        "MiB",
    ),
}
