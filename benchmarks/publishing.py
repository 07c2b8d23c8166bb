"""Cases for publish and synchronize, from a database to Redis."""

import json
import statistics
import time
from contextlib import ExitStack, contextmanager

import psutil
from pydantic_core import to_json
from sqlalchemy import create_engine

from bridge import Messenger
from tests.support.servers import Redis


@contextmanager
def catalogue(run, count, *, with_triggers=True):
    """A table of products, and an empty Redis."""
    with ExitStack() as stack:
        redis = stack.enter_context(Redis())
        resources = {run.queue: {"table": run.queue, "target": "storage"}}
        publish = {"targets": {"storage": redis.dsn}, "resources": resources}
        settings = {"connections": {"default": run.dsn}, "publish": publish}
        run.config.write_text(json.dumps({"messenger": settings}))
        messenger = stack.enter_context(Messenger.from_yaml(run.config))
        database = messenger.transport("publish.events").database
        engine = create_engine(database.url)
        stack.callback(engine.dispose)
        connection = stack.enter_context(engine.connect())
        columns = "id INTEGER PRIMARY KEY, sku VARCHAR(40), name TEXT, price INTEGER, note TEXT"
        connection.exec_driver_sql(f"CREATE TABLE {run.queue} ({columns})")
        rows = [(n, f"SKU-{n}", f"Product {n}", 0, "x" * 150) for n in range(count)]
        marks = ", ".join([database.dialect.placeholder] * 5)
        connection.exec_driver_sql(f"INSERT INTO {run.queue} VALUES ({marks})", rows)
        connection.commit()
        if with_triggers:
            messenger.publishing.setup()
            stack.callback(_empty_the_queue, connection)
        yield connection, redis.connect()


def _empty_the_queue(connection):
    connection.exec_driver_sql("DELETE FROM messenger_messages")
    connection.commit()


def _update(run, connection, price, condition="1 = 1"):
    connection.exec_driver_sql(f"UPDATE {run.queue} SET price = {price} WHERE {condition}")
    connection.commit()


def _wait(condition, pause):
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeError("the documents did not arrive")
        time.sleep(pause)


def _wait_for_price(run, redis, row, price):
    _wait(lambda: b'"price":%d,' % price in (redis.get(f"kv:{run.queue}:{row}") or b""), 0.001)


def select_and_set(run, count=50_000):
    with catalogue(run, count, with_triggers=False) as (connection, redis):
        started = time.perf_counter()
        cursor = connection.connection.cursor()
        cursor.execute(f"SELECT * FROM {run.queue}")
        names = [column[0] for column in cursor.description]
        while rows := cursor.fetchmany(500):
            pipeline = redis.pipeline(transaction=False)
            for row in rows:
                pipeline.set(
                    f"kv:{run.queue}:{row[0]}", to_json(dict(zip(names, row, strict=True)))
                )
            pipeline.execute()
        return count / (time.perf_counter() - started)


def bulk_update(run, count=50_000, *, measure_memory=False):
    """The rows are published first, so the UPDATE replaces every document."""
    with catalogue(run, count) as (connection, redis), run.worker("--all") as worker:
        _update(run, connection, 1, "id = 0")
        _wait_for_price(run, redis, 0, 1)
        for price in (2, 3):
            _update(run, connection, price)
            started = time.perf_counter()
            _wait(lambda: not _is_anything_queued(connection), 0.05)
            seconds = time.perf_counter() - started
        documents = redis.mget(f"kv:{run.queue}:{row}" for row in range(count))
        if not all(b'"price":3,' in document for document in documents):
            raise RuntimeError("some documents are stale")
        memory = psutil.Process(worker.pid).memory_info().rss / 2**20
        return memory if measure_memory else count / seconds


def _is_anything_queued(connection):
    newest = connection.exec_driver_sql("SELECT max(id) FROM messenger_messages").scalar()
    connection.commit()
    return newest is not None


def latency(run, samples=200):
    """The 95th percentile, in milliseconds."""
    with catalogue(run, samples) as (connection, redis), run.worker("--all"):
        seconds = []
        for row in range(samples):
            _update(run, connection, 1, f"id = {row}")
            started = time.perf_counter()
            _wait_for_price(run, redis, row, 1)
            seconds.append(time.perf_counter() - started)
            time.sleep(0.02)
        return statistics.quantiles(seconds[1:], n=20)[-1] * 1000


def writing(run, *, with_triggers, rows_at_once):
    """Microseconds for each row that the application updates."""
    count = 50_000 if rows_at_once > 1 else 1000
    with catalogue(run, count, with_triggers=with_triggers) as (connection, _):
        started = time.perf_counter()
        for first in range(0, count, rows_at_once):
            _update(run, connection, 1, f"id BETWEEN {first} AND {first + rows_at_once - 1}")
        return (time.perf_counter() - started) / count * 1e6
