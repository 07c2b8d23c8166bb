"""Deletes a transport's queue, exchange or binding with the broker's own means."""

import json
import shutil
import time
from contextlib import closing

from bridge.transports.amqp.link import Link
from bridge.transports.beanstalkd import bindings as beanstalkd_bindings


def delete(transport, part):
    """The transport has one queue with one binding key, on a topic exchange."""
    [(queue, key)] = transport.topology.bindings
    _BY_TRANSPORT[type(transport).__name__](transport, part, queue, key)


def _on_rabbitmq(transport, part, queue, key):
    exchange = transport.topology.exchange
    with closing(Link(transport.connector, 0, time.monotonic() + 30)) as link:
        if part == "queue":
            link.admin.queue_delete(queue)
        elif part == "exchange":
            link.admin.exchange_delete(exchange)
        else:
            link.admin.queue_unbind(queue, exchange, key)


def _on_redis(transport, part, queue, key):
    bindings = f"{transport.topology.exchange}__bindings"
    if part == "queue":
        transport.client.delete(queue)
    elif part == "exchange":
        transport.client.delete(bindings, f"{bindings}_version")
    else:
        transport.client.srem(bindings, json.dumps([queue, key]))


def _on_sql(transport, part, queue, key):
    table = transport.options.table_name
    statements = {
        "queue": f"DROP TABLE {table}",
        "exchange": f"DROP TABLE {table}_bindings",
        "binding": f"DELETE FROM {table}_bindings WHERE queue_name = '{queue}'",
    }
    transport.database.run(statements[part])


def _on_mongodb(transport, part, queue, key):
    ours = {"_id": transport.topology.exchange}
    with transport.collection("" if part == "queue" else "_bindings") as collection:
        if part == "binding":
            collection.update_one(ours, {"$pull": {"bindings": [queue, key]}})
        else:
            collection.drop()


def _on_files(transport, part, queue, key):
    bindings = transport.root / ".bindings" / transport.topology.exchange
    if part == "binding":
        for file in bindings.glob("*.json"):
            file.unlink()
        return
    # Moved away first, as a worker would put files into the folder while it is being emptied.
    folder = transport.root / queue if part == "queue" else bindings
    shutil.rmtree(folder.rename(transport.root.with_name("deleted")))


def _on_beanstalkd(transport, part, queue, key):
    tube = f"{transport.topology.exchange}.bindings"
    with closing(transport.connect()) as client:
        if part == "binding":
            beanstalkd_bindings.change(client, tube, lambda found: found - {(queue, key)})
        elif part == "exchange":
            job_id, _ = beanstalkd_bindings.peek(client, tube)
            if job_id is None:
                raise FileNotFoundError(f"{tube} holds no bindings")
            client.delete(job_id)
        # A tube cannot be deleted. It vanishes by itself when nothing uses it.


_BY_TRANSPORT = {
    "AmqpTransport": _on_rabbitmq,
    "RedisTransport": _on_redis,
    "SqlTransport": _on_sql,
    "MongoTransport": _on_mongodb,
    "FilesystemTransport": _on_files,
    "BeanstalkdTransport": _on_beanstalkd,
}
