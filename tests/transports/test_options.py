"""DSN forms and options. Nothing here connects."""

import pytest

from bridge import ConfigError
from tests.support.apps import local


def build(dsn, **options):
    connections = {"default": "postgresql://app:secret@db/shop?serverVersion=16&charset=utf8"}
    transports = {"t": {"dsn": dsn, "options": options}}
    return local(transports=transports, connections=connections).transport("t")


@pytest.mark.parametrize(
    ("dsn", "options", "address", "exchange", "queue"),
    [
        ("amqp://", {}, "amqp://localhost:5672/%2f", None, "messages"),
        ("amqps://u:p@h/shop/orders", {}, "amqps://h:5671/shop", "orders", "orders"),
        ("amqp://a,b:1/%2f/x", {"exchange": {"name": "y"}}, "amqp://a:5672,b:1/%2f", "y", "x"),
        ("amqp://h/a?vhost=c&exchange[name]=e&queues[q][binding_keys][0]=k",
         {"vhost": "b"}, "amqp://h:5672/c", "e", "q"),
        ("redis://pass@h/jobs/group/me?stream=x", {}, "redis://h:6379", None, "jobs"),
        ("redis://h?stream=a&dbindex=2", {"stream": "b"}, "redis://h:6379?dbindex=2", None, "a"),
        ("redis://h?protocol=3&retry_on_timeout=1", {}, "redis://h:6379", None, "messages"),
        ("redis:///run/redis.sock", {}, "redis:///run/redis.sock", None, "messages"),
        ("redis:?host[a:1]&host[b]&sentinel_master=m",
         {}, "redis://a:1,b:26379/m", None, "messages"),
        ("doctrine://default?queue_name=a", {"queue_name": "b"}, "postgresql://db/shop", None, "a"),
        ("postgresql+asyncpg://u@h/d?sslmode=require", {}, "postgresql://h/d", None, "default"),
        ("mysql://u@h/d?table_name=jobs", {}, "mysql://h/d?table_name=jobs", None, "default"),
        ("beanstalkd://h?tube_name=a", {"tube_name": "b"}, "beanstalkd://h:11300", None, "b"),
        ("mongodb://u:p@h/d?replicaSet=r", {}, "mongodb://h/d/messenger_messages", None, "default"),
        ("filesystem:///srv/q", {}, "filesystem:///srv/q", None, "default"),
        ("sqlite:////srv/q.db", {"heartbeat": 5, "stream": "x"},
         "sqlite:////srv/q.db", None, "default"),
    ],
)  # fmt: skip
def test_a_dsn_is_read_as_symfony_reads_it(dsn, options, address, exchange, queue):
    transport = build(dsn, **options)

    assert transport.address == address
    assert (transport.topology.exchange, list(transport.topology.queues)) == (exchange, [queue])


@pytest.mark.parametrize(
    ("dsn", "options", "reason"),
    [
        ("amqp://h", {"prefetch_count": 5}, "'prefetch_count' is not supported"),
        ("amqp://h", {"delay": {"queue_name_pattern": "x"}}, "'queue_name_pattern' is not"),
        ("amqp://h", {"queues": {"q": {"flags": 0}}}, "only 2 .durable."),
        ("amqp://h?hartbeat=1", {}, "Did you mean 'heartbeat'"),
        ("amqp://u:p@a;amqp://u:p@b", {}, "several hosts in one DSN"),
        ("amqps://h", {"cacert": "/no/such.pem"}, "no file /no/such.pem"),
        ("redis://h", {"stream_max_entries": 100}, "delete unread messages"),
        ("redis://h?cluster=1", {}, "'cluster' is not supported"),
        ("redis://h/0/jobs", {}, "dbindex=N"),
        ("redis://a,b", {}, "sentinel_master"),
        ("redis://h", {"keep_handled": "1d"}, "needs an SQL transport"),
        ("redis://h", {"exchange": {"type": "headers"}}, "needs RabbitMQ"),
        ("sqlite:///a.db?queue_nam=x", {}, "Did you mean 'queue_name'"),
        ("sqlite:///a.db", {"table_name": "x; DROP TABLE y"}, "'table_name' cannot be"),
        ("sqlite:///a.db", {"keep_handled": "a while"}, "such as 90s"),
        ("mongodb://h?nonsense=1", {}, "'nonsense'"),
        ("beanstalkd://h", {"tube_name": "a b"}, "no tube name"),
        ("filesystem://", {}, "Name a folder"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(dsn, options, reason):
    with pytest.raises(ConfigError, match=reason):
        build(dsn, **options)


def test_a_package_adds_a_transport_by_entry_point(tmp_path, monkeypatch):
    metadata = tmp_path / "pigeon-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: pigeon\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[messenger_bridge.transports]\npigeon = bridge.transports.in_memory:InMemoryTransport\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    assert build("pigeon://loft").address == "pigeon://loft"
