"""The bare client libraries plus pydantic, with the same durability and no framework."""

import os
import sqlite3
import time
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import amqp
import greenstalk
import kombu
import psycopg
import pymongo
import pymysql
import redis

from benchmarks.run import require
from benchmarks.workload import adapter, chunks, orders

_PERSISTENT = {"delivery_mode": 2, "content_type": "application/json"}


def dispatch(run, count=3000):
    messages = list(orders(count))
    with _SENDERS[urlsplit(run.dsn).scheme](run) as send:
        started = time.perf_counter()
        for message in messages:
            send(adapter.dump_json(message))
        return count / (time.perf_counter() - started)


@contextmanager
def _amqp_sender(run):
    with kombu.Connection(run.dsn, transport_options={"confirm_publish": True}) as connection:
        connection.default_channel.queue_declare(run.queue, durable=True, auto_delete=False)
        producer = connection.Producer(routing_key=run.queue)
        yield lambda body: producer.publish(body, content_encoding="binary", **_PERSISTENT)


@contextmanager
def _redis_sender(run):
    with redis.Redis.from_url(run.dsn) as client:
        yield lambda body: client.xadd(run.queue, {"message": body})


@contextmanager
def _sql_sender(run):
    with _table(run) as (cursor, mark):
        statement = f"INSERT INTO {run.queue} (body) VALUES ({mark})"
        yield lambda body: cursor.execute(statement, [body.decode()])


@contextmanager
def _mongodb_sender(run):
    with pymongo.MongoClient(run.dsn, w="majority", journal=True) as client:
        collection = client.test.create_collection(run.queue)
        yield lambda body: collection.insert_one({"body": body})


@contextmanager
def _beanstalkd_sender(run):
    address = ("127.0.0.1", urlsplit(run.dsn).port)
    with greenstalk.Client(address, encoding=None, use=run.queue) as client:
        yield client.put


@contextmanager
def _file_sender(run):
    (folder := run.folder / run.queue).mkdir()
    descriptor = os.open(folder, os.O_RDONLY)

    def send(body):
        with (folder / "draft").open("wb", buffering=0) as draft:
            draft.write(body)
            os.fsync(draft.fileno())
        (folder / "draft").rename(folder / str(time.time_ns()))
        os.fsync(descriptor)

    yield send
    os.close(descriptor)


_SENDERS = {
    "amqp": _amqp_sender,
    "redis": _redis_sender,
    **dict.fromkeys(["sqlite", "postgresql", "mysql"], _sql_sender),
    "mongodb": _mongodb_sender,
    "beanstalkd": _beanstalkd_sender,
    "filesystem": _file_sender,
}


@contextmanager
def _table(run):
    """A cursor that commits each statement, and its driver's placeholder."""
    url, key, mark = urlsplit(run.dsn), "SERIAL PRIMARY KEY", "%s"
    if url.scheme == "sqlite":
        connection = sqlite3.connect(run.folder / f"{run.queue}.db", isolation_level=None)
        connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL")
        key, mark = "INTEGER PRIMARY KEY", "?"
    elif url.scheme == "postgresql":
        connection = psycopg.connect(run.dsn, autocommit=True)
    else:
        login = {"host": url.hostname, "port": url.port, "user": url.username}
        connection = pymysql.connect(**login, database="test", autocommit=True)
    with closing(connection):
        cursor = connection.cursor()
        cursor.execute(f"CREATE TABLE {run.queue} (id {key}, body TEXT, taken INTEGER)")
        yield cursor, mark


def amqp_dispatch_many(run, count=20_000):
    messages = chunks(orders(count))
    with amqp.Connection(f"127.0.0.1:{urlsplit(run.dsn).port}") as connection:
        channel, confirmed, sent = connection.channel(), [0], 0
        channel.queue_declare(run.queue, durable=True, auto_delete=False)
        channel.confirm_select()
        channel.events["basic_ack"].add(lambda tag, _: confirmed.append(tag))
        started = time.perf_counter()
        for chunk in messages:
            for order in chunk:
                message = amqp.Message(adapter.dump_json(order), **_PERSISTENT)
                channel.basic_publish(message, routing_key=run.queue)
            sent += len(chunk)
            while confirmed[-1] < sent:
                connection.drain_events()
        return count / (time.perf_counter() - started)


def amqp_consume(run, count=20_000):
    amqp_dispatch_many(run, count)
    times = []

    def handle(message):
        adapter.validate_json(message.body)
        times.append(time.perf_counter())
        if len(times) % 100 == 0:
            channel.basic_ack(message.delivery_tag, multiple=True)

    with amqp.Connection(f"127.0.0.1:{urlsplit(run.dsn).port}") as connection:
        channel = connection.channel()
        channel.basic_qos(0, 1000, False)
        channel.basic_consume(run.queue, callback=handle)
        while len(times) < count:
            connection.drain_events()
    return count / (times[-1] - times[0])


def redis_dispatch_many(run, count=20_000):
    messages = chunks(orders(count))
    with redis.Redis.from_url(run.dsn) as client:
        started = time.perf_counter()
        for chunk in messages:
            pipeline = client.pipeline(transaction=False)
            for order in chunk:
                pipeline.xadd(run.queue, {"message": adapter.dump_json(order)})
            pipeline.execute()
        return count / (time.perf_counter() - started)


def redis_consume(run, count=20_000):
    redis_dispatch_many(run, count)
    with redis.Redis.from_url(run.dsn, protocol=2) as client:
        client.xgroup_create(run.queue, "group", "0")

        def next_batch():
            reply = client.xreadgroup("group", "me", {run.queue: ">"}, 200)
            return [(it, fields[b"message"]) for it, fields in reply[0][1]] if reply else []

        def ack(ids):
            client.pipeline().xack(run.queue, "group", *ids).xdel(run.queue, *ids).execute()

        return _drain(next_batch, ack, count)


def sql_consume(run, count=20_000):
    with _table(run) as (cursor, mark):
        rows = [[adapter.dump_json(order).decode()] for order in orders(count)]
        cursor.execute("BEGIN")
        cursor.executemany(f"INSERT INTO {run.queue} (body) VALUES ({mark})", rows)
        cursor.execute("COMMIT")
        cursor.execute(f"ANALYZE {run.queue}")
        free = f"SELECT id FROM {run.queue} WHERE taken IS NULL ORDER BY id LIMIT 200"
        free = f"IN ({free})" if mark == "?" else f"= ANY(ARRAY({free} FOR UPDATE SKIP LOCKED))"
        claim = f"UPDATE {run.queue} SET taken = 1 WHERE id {free} RETURNING id, body"

        def ack(ids):
            cursor.execute(f"DELETE FROM {run.queue} WHERE id IN ({','.join(map(str, ids))})")

        return _drain(lambda: cursor.execute(claim).fetchall(), ack, count)


def _drain(next_batch, ack, count):
    started, seen = time.perf_counter(), set()
    while batch := next_batch():
        seen.update(adapter.validate_json(body).order_id for _, body in batch)
        ack([key for key, _ in batch])
    require(len(seen), count, "messages handled")
    return count / (time.perf_counter() - started)
