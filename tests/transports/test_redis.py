from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from bridge.errors import TransportError, TransportMisconfigured
from bridge.stamps import DelayStamp
from bridge.testing.probe import Probe
from bridge.testing.rig import take, wait_until
from bridge.transports.redis import receiver as redis_receiver
from bridge.worker.failures import Selection
from tests.support.apps import failures, on, stored
from tests.support.servers import Redis, Sentinel


@on("redis")
def test_with_two_groups_an_entry_stays_for_both_and_a_retry_is_for_one(rig):
    messenger = rig.open({group: rig.queue("work", group=group) for group in ("a", "b")})
    messenger.setup_transports()
    length = partial(messenger.transport("a").client.xlen, rig.name("work"))
    messenger.dispatch(Probe(1, failures=1))

    assert messenger.consume("a", until_empty=True) == 1
    assert length() == 2
    assert messenger.transport("a").count(rig.name("work")).ready == 0
    assert messenger.consume("b", until_empty=True) == 1
    assert messenger.consume("a", until_empty=True) == 0
    assert (len(rig.entries("started")), length()) == (4, 0)


@on("redis")
def test_entries_that_are_kept_after_their_ack_are_not_counted(rig):
    messenger = rig.open({"work": rig.queue("work", delete_after_ack=False)})
    messenger.dispatch_many(map(Probe, range(500)))

    messenger.consume(limit=490)

    assert messenger.transport("work").count(rig.name("work")) == (10, 0, 0)
    assert messenger.transport("work").client.xlen(rig.name("work")) == 500


@on("redis")
def test_foreign_and_deleted_entries_do_not_stop_a_worker(rig):
    messenger = rig.open({"work": rig.queue("work", lease=0.001)})
    client = messenger.transport("work").client
    messenger.dispatch(Probe(1))
    [abandoned] = take(rig.receiver(messenger, "work", "work"), 1)
    client.xdel(rig.name("work"), abandoned.receipt)
    client.xadd(rig.name("work"), {"sensor": "7"})

    rig.open({"work": rig.queue("work")}).consume(until_empty=True)

    assert [parked.delivery.body for parked in failures(messenger)] == [b"sensor\n7"]
    assert messenger.transport("work").count(rig.name("work")) == (0, 0, 0)


def test_a_password_and_a_database_number_are_used(rig, own_server):
    server = own_server(Redis("--requirepass", "p@ss+%"))
    messenger = rig.open({"work": f"redis://p%40ss+%25@127.0.0.1:{server.port}/jobs?dbindex=3"})

    messenger.dispatch(Probe(1))

    assert list(messenger.transport("work").client.info("keyspace")) == ["db3"]
    with pytest.raises(TransportMisconfigured):
        rig.open({"work": f"redis://:wrong@127.0.0.1:{server.port}"}).dispatch(Probe(2))


def test_a_worker_binds_its_queue_again_after_a_flush(rig, own_server):
    server = own_server(Redis())
    here = {"dsn": server.dsn}
    messenger = rig.open({"out": rig.exchange({}) | here, "in": rig.exchange({"in": ["#"]}) | here})
    rig.start("consume")
    wait_until(lambda: server.connect().exists(rig.name("events__bindings")))

    server.connect().flushall()
    wait_until(lambda: server.connect().exists(rig.name("events__bindings")))
    messenger.dispatch(Probe(1))

    assert wait_until(rig.numbers) == [1]


def test_sender_and_worker_follow_a_sentinel_failover(rig, own_server):
    primary = own_server(Redis("--repl-diskless-sync-delay", 0))
    own_server(Redis("--replicaof", "127.0.0.1", primary.port))
    wait_until(lambda: primary.connect().info().get("slave0", {}).get("state") == "online")
    sentinel = own_server(Sentinel(primary))
    messenger = rig.open({"work": f"{sentinel.dsn}/jobs?sentinel_master=main"})
    messenger.dispatch(Probe(1))
    rig.start("consume")
    wait_until(rig.numbers)
    wait_until(lambda: sentinel.connect().sentinel_slaves("main"))

    primary.kill()
    wait_until(lambda: sentinel.connect().sentinel_master("main")["port"] != primary.port)
    messenger.dispatch(Probe(2))

    assert wait_until(lambda: 2 in rig.numbers())


def test_a_full_server_can_still_be_drained(rig, own_server):
    server = own_server(Redis())
    transports = {"work": rig.exchange({"work": ["#"]}) | {"dsn": server.dsn}}
    rig.open(transports).dispatch_many(Probe(number, "x" * 20_000) for number in range(100))
    rig.open(transports).dispatch(Probe(100), DelayStamp(1))
    server.connect().config_set("maxmemory", server.connect().info()["used_memory"] - 1_000_000)

    assert rig.open(transports).consume(limit=101) == 101


def test_a_parked_message_can_be_counted_and_removed_on_a_full_server(rig, own_server):
    server = own_server(Redis())
    messenger = rig.open({"work": rig.queue("work") | {"dsn": server.dsn}})
    messenger.dispatch(Probe(1, failures=9))
    messenger.consume(until_empty=True)
    server.connect().config_set("maxmemory", 1)

    assert messenger.transport("work").count(rig.name("work.error")).ready == 1
    [(_, problem)] = messenger.failures.remove(Selection())

    assert problem is None
    assert failures(messenger) == []


@on("redis", "valkey")
def test_a_worker_that_was_long_silent_keeps_what_it_reclaims(rig, monkeypatch):
    monkeypatch.setattr(redis_receiver, "_FORGOTTEN_AFTER_MS", 0)
    # The server goes through consumers by name, and the dead one must come first.
    names = iter(["bridge-1-a", "bridge-30000-z"])
    monkeypatch.setattr(redis_receiver, "consumer_name", lambda lease: next(names))
    messenger = rig.open({"work": rig.queue("work")})
    dead, silent = (rig.receiver(messenger, "work", "work") for _ in range(2))
    messenger.dispatch(Probe(1))
    take(dead, 1)
    client = messenger.transport("work").client
    client.xgroup_createconsumer(rig.name("work"), "symfony", "bridge-30000-z")
    wait_until(lambda: client.xinfo_consumers(rig.name("work"), "symfony")[1]["idle"] > 1)

    reclaimed = take(silent, 1)

    assert silent.renew(reclaimed) == []


@on("redis")
def test_entries_that_lost_their_consumer_are_reported_with_a_command_that_works(rig, caplog):
    messenger = rig.open({"work": rig.queue("work")})
    client, stream = messenger.transport("work").client, rig.name("work")
    messenger.dispatch(Probe(1))
    take(rig.receiver(messenger, "work", "work"), 1)
    messenger.consume(until_empty=True)
    assert not caplog.messages
    [consumer] = [row for row in client.xinfo_consumers(stream, "symfony") if row["pending"]]
    client.xgroup_delconsumer(stream, "symfony", consumer["name"])

    messenger.consume(until_empty=True)
    [warning] = caplog.messages
    client.execute_command(*warning.split("`")[1].split())

    assert messenger.consume(until_empty=True) == 1


@on("redis")
def test_more_than_a_hundred_queues_can_wait_at_once(rig):
    queues = {f"q{number}": ["#"] for number in range(120)}
    messenger = rig.open({"work": rig.exchange(queues)})
    messenger.setup_transports()
    client = messenger.transport("work").client
    receivers = [rig.receiver(messenger, "work", queue) for queue in queues]

    with ThreadPoolExecutor(120) as threads:
        waits = [threads.submit(receiver.receive, 1, 20) for receiver in receivers]
        wait_until(lambda: client.info("clients")["blocked_clients"] >= 120, 15)
        messenger.dispatch(Probe(1))

    assert [len(wait.result()) for wait in waits] == [1] * 120


@on("redis")
@pytest.mark.parametrize("deleted", ["events__bindings", "events__bindings_version"])
def test_a_sender_notices_changed_bindings_whichever_key_is_deleted(rig, deleted):
    rig.open({"in": rig.exchange({"a": ["#"]})}).setup_transports()
    sender = rig.open({"out": rig.exchange({})})
    client = sender.transport("out").client
    client.delete(rig.name("events__bindings_version"))
    sender.dispatch(Probe(1))

    client.delete(rig.name("events__bindings"))
    if deleted.endswith("version"):
        rig.open({"in": rig.exchange({"b": ["#"]})}).setup_transports()
        client.delete(rig.name(deleted))
    sender.dispatch(Probe(2))

    assert len(stored(sender, "out", rig.name("a"))) == 1


def test_a_send_to_a_replica_says_so(rig, own_server):
    primary = own_server(Redis("--repl-diskless-sync-delay", 0))
    replica = own_server(Redis("--replicaof", "127.0.0.1", primary.port))
    wait_until(lambda: primary.connect().info().get("slave0", {}).get("state") == "online")
    rig.open({"work": primary.dsn}).dispatch(Probe(1))

    with pytest.raises(TransportError, match="read only replica"):
        rig.open({"work": replica.dsn}).dispatch(Probe(2))
