import secrets
import signal
from concurrent.futures import ThreadPoolExecutor

import pymysql
import pytest

from bridge import MessageRejected, TransportError
from bridge.stamps import DelayStamp, MessageIdStamp
from bridge.testing.probe import Probe
from bridge.testing.rig import wait_until
from bridge.transports import Packet
from bridge.worker.failures import Selection
from chaos.proxy import Proxy
from tests.support.apps import failures, local, on, running, stored
from tests.support.servers import Beanstalkd, MariaDb, Redis


@on("postgresql", "mysql", "redis", "mongodb", "beanstalkd")
def test_a_send_to_a_frozen_server_ends(rig, servers, request):
    server = servers(request.node.callspec.params["broker"])
    rig.open({"work": rig.queue("work")}).setup_transports()
    messenger = rig.open({"work": rig.queue("work", send_timeout=2)})
    messenger.dispatch(Probe(1))

    server.signal_all(signal.SIGSTOP)
    try:
        with pytest.raises(TransportError):
            messenger.dispatch(Probe(2))
    finally:
        server.signal_all(signal.SIGCONT)
    messenger.dispatch(Probe(3))
    messenger.consume(until_empty=True)

    assert {1, 3} <= set(rig.numbers())


@on("rabbitmq", "redis", "postgresql", "mysql", "mongodb", "filesystem", "beanstalkd")
@pytest.mark.parametrize("failures_are_here", [True, False])
def test_the_failure_transport_can_be_on_another_broker(rig, failures_are_here):
    elsewhere = {"dsn": f"sqlite:///{rig.folder}/other.db"}
    transports = {"work": rig.queue("work"), "failed": rig.queue("failed")}
    transports["work" if failures_are_here else "failed"] |= elsewhere
    messenger = rig.open(transports, failure_transport="failed")
    messenger.transport("work").send([Packet(b"\xff\0", {"X-Trace": "ż"})])

    messenger.consume(until_empty=True)
    assert (len(stored(messenger, "failed")), stored(messenger)) == (1, [])
    wait_until(lambda: list(messenger.failures.retry(Selection())))

    [replayed] = stored(messenger)
    assert (replayed.body, replayed.headers["X-Trace"]) == (b"\xff\0", "ż")
    assert failures(messenger) == []


@on("filesystem", "mongodb")
def test_a_worker_completes_the_fan_out_of_a_sender_that_died(rig, monkeypatch):
    messenger = rig.open({"work": rig.exchange({"a": ["#"], "b": ["#"]}, lease=1)})
    transport = messenger.transport("work")

    def die(*arguments):
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(transport, "_fan_out", die)
        messenger.dispatch(Probe(1))
    assert stored(messenger) == []
    messenger.consume(limit=2)

    assert sorted(entry["queue"][-1] for entry in rig.entries()) == ["a", "b"]


@on("filesystem")
def test_a_queue_name_is_never_a_path_and_stray_files_are_no_messages(rig):
    messenger = rig.open({"work": rig.queue("work") | {"options": {"queue_name": "../.."}}})
    messenger.dispatch(Probe(1))
    waiting = messenger.transport("work").folders_of("../..").waiting
    (waiting / ".DS_Store").write_text("")

    assert waiting.resolve().is_relative_to(rig.folder / "queues")
    assert messenger.consume(until_empty=True) == 1
    assert failures(messenger) == []


def test_a_job_near_the_limit_of_beanstalkd_can_still_be_parked(rig, own_server):
    server = own_server(Beanstalkd(max_job_bytes=65535))
    messenger = rig.open({"work": {"dsn": server.dsn}})

    with pytest.raises(MessageRejected, match="larger -z"):
        messenger.dispatch(Probe(1, "x" * 65535))
    messenger.dispatch(Probe(2, secrets.token_hex(32_600), failures=9))
    messenger.consume(until_empty=True)

    [parked] = failures(messenger)
    assert len(parked.delivery.body) > 65_200


@on("beanstalkd")
def test_services_that_bind_at_once_on_beanstalkd_lose_no_binding(rig):
    services = [rig.open({"in": rig.exchange({f"q{n}": ["#"]})}) for n in range(12)]
    with ThreadPoolExecutor(12) as threads:
        list(threads.map(lambda service: service.setup_transports(), services))

    rig.open({"out": rig.exchange({})}).dispatch(Probe(1))

    assert [len(stored(service, "in")) for service in services] == [1] * 12


@on("sqlite", "filesystem", "redis", "postgresql", "mysql", "mongodb")
def test_due_times_ignore_time_zones_and_equal_messages_stay_distinct(rig, monkeypatch):
    messenger = rig.open({"work": rig.queue("work")})
    for delay in (100, 100, 3_600_000):
        messenger.dispatch(Probe(delay), DelayStamp(delay), MessageIdStamp("same"))

    for zone in ("AAA-14", "BBB+12"):
        monkeypatch.setenv("TZ", zone)
        assert rig.run("consume", "--limit=1", "--time-limit=30").returncode == 0

    assert rig.numbers() == [100, 100]
    assert messenger.transport("work").count(rig.name("work")) == (0, 1, 0)


@pytest.mark.parametrize(
    ("dsn", "option", "value"),
    [
        ("redis://127.0.0.1:1?timeout=2m", "timeout", 120),
        ("redis://127.0.0.1:1?read_timeout=0", "read_timeout", 0),
        ("redis://127.0.0.1:1?claim_interval=90s", "claim_interval", 90_000),
        ("redis://127.0.0.1:1?retry_interval=100", "retry_interval", 100),
        ("beanstalkd://127.0.0.1:1?ttr=2m", "ttr", 120),
        ("beanstalkd://127.0.0.1:1?timeout=500ms", "timeout", 0.5),
    ],
)
def test_a_duration_may_be_text_and_a_number_keeps_its_unit(dsn, option, value):
    transport = local(transports={"t": dsn}).transport("t")

    assert getattr(transport.topology.options, option) == value


def as_root(server, statement):
    with pymysql.connect(host="127.0.0.1", port=server.port, user="root") as connection:
        connection.query(statement)


@pytest.mark.parametrize("server", [Redis, MariaDb])
def test_a_worker_leaves_a_primary_that_was_demoted(rig, own_server, server):
    old, new = own_server(server()), own_server(server())
    proxy = rig.enter_context(Proxy(old.port))
    work = rig.queue("work") | {"dsn": old.dsn.replace(str(old.port), str(proxy.port))}
    if server is MariaDb:
        for it in (old, new):
            as_root(it, "CREATE USER app@localhost")
        work["dsn"] = work["dsn"].replace("root@", "app@")
    messenger = rig.open({"work": work})
    messenger.dispatch(Probe(1))
    with running(messenger):
        wait_until(lambda: rig.numbers() and not stored(messenger))
        messenger.dispatch(Probe(2), DelayStamp(1500))
        proxy.target_port = new.port
        if server is Redis:
            old.connect().replicaof("127.0.0.1", new.port)
        else:
            as_root(old, "SET GLOBAL read_only = 1")
        rig.open({"work": work}).dispatch(Probe(3))

        wait_until(lambda: 3 in rig.numbers())


def test_a_first_send_that_meets_a_failover_sets_the_new_primary_up(rig, own_server):
    old, new = own_server(MariaDb()), own_server(MariaDb())
    for server in (old, new):
        as_root(server, "CREATE USER app@localhost")
    proxy = rig.enter_context(Proxy(old.port))
    work = rig.queue("work") | {"dsn": f"mysql://app@127.0.0.1:{proxy.port}/test"}
    rig.open({"work": work}).dispatch(Probe(1))
    proxy.target_port = new.port
    as_root(old, "SET GLOBAL read_only = 1")
    messenger = rig.open({"work": work})

    messenger.dispatch(Probe(2))

    assert len(stored(messenger)) == 1


@on("mongodb")
def test_a_foreign_document_is_parked(rig):
    messenger = rig.open({"work": rig.queue("work")})
    with messenger.transport("work").collection() as messages:
        foreign = {"body": "text", "headers": {"a": 1}, "available_at": 0}
        messages.insert_one(foreign | {"queue_name": rig.name("work")})

    messenger.consume(until_empty=True)

    assert [it.delivery.body for it in failures(messenger)] == [b"text"]
