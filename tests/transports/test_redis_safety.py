"""Servers that would lose what they confirm: eviction, no persistence, and failovers."""

import signal

import pytest

from bridge.errors import TransportError, TransportMisconfigured
from bridge.stamps import DelayStamp
from bridge.testing.probe import Probe
from bridge.testing.rig import wait_until
from bridge.transports.redis.writer import Line
from chaos.proxy import Proxy
from tests.support.apps import failures, running, stored
from tests.support.servers import Redis, Sentinel, Valkey

EVICTING = ("--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru")
QUICK_SYNC = ("--repl-diskless-sync-delay", 0)


def open_on(rig, server, **options):
    return rig.open({"work": rig.queue("work", **options) | {"dsn": server.dsn}})


def error_of_sending(messenger):
    try:
        messenger.dispatch(Probe(0))
    except TransportError as error:
        return error
    return None


def await_replicas(primary, count):
    """Until they have acknowledged a write, which a new replica takes up to a second to do."""
    with primary.connect() as client:
        wait_until(lambda: client.info()["connected_slaves"] == count)
        wait_until(lambda: client.pipeline(False).incr("n").wait(count, 100).execute()[1] == count)


@pytest.fixture
def replicated(own_server):
    def start(kind=Redis):
        primary = own_server(kind(*QUICK_SYNC))
        replica = own_server(kind(*QUICK_SYNC, "--replicaof", "127.0.0.1", primary.port))
        await_replicas(primary, 1)
        return primary, replica

    return start


@pytest.mark.parametrize("auto_setup", [True, False])
def test_a_server_that_evicts_is_refused_to_senders_and_workers(rig, own_server, auto_setup):
    server = own_server(Redis(*EVICTING))
    messenger = open_on(rig, server, auto_setup=auto_setup)

    with pytest.raises(TransportMisconfigured, match=r"allkeys-lru.*noeviction.*durable: false"):
        messenger.dispatch(Probe(1))
    with pytest.raises(TransportMisconfigured, match="allkeys-lru"):
        messenger.consume(time_limit=30)
    with pytest.raises(TransportMisconfigured, match="allkeys-lru"):
        messenger.setup_transports()

    assert server.connect().dbsize() == 0


@pytest.mark.parametrize(
    ("settings", "query"),
    [
        ((*EVICTING, "--appendonly", "no"), "?durable=false"),
        (("--maxmemory-policy", "allkeys-lru"), ""),
        (("--maxmemory", "100mb", "--maxmemory-policy", "volatile-lru"), ""),
        (("--rename-command", "CONFIG", ""), ""),
    ],
)
def test_a_server_is_used_without_a_word_if_it_is_safe_or_need_not_be(
    rig, own_server, caplog, settings, query
):
    messenger = rig.open({"work": own_server(Redis(*settings)).dsn + query})

    messenger.dispatch(Probe(1))

    assert messenger.consume(until_empty=True) == 1
    assert not caplog.records


def test_a_policy_that_is_changed_under_a_sender_is_refused_until_it_is_mended(rig, own_server):
    server = own_server(Redis("--maxmemory", "100mb"))
    messenger = open_on(rig, server)
    messenger.dispatch(Probe(1))

    server.connect().config_set("maxmemory-policy", "allkeys-lfu")
    error = wait_until(lambda: error_of_sending(messenger))
    server.connect().config_set("maxmemory-policy", "noeviction")

    assert isinstance(error, TransportMisconfigured)
    assert error_of_sending(messenger) is None


@pytest.mark.parametrize(
    ("settings", "advice"),
    [(("--appendonly", "no"), "appendonly yes"), (("--rename-command", "INFO", ""), "+info")],
)
def test_a_doubtful_server_is_reported_once(rig, own_server, caplog, settings, advice):
    dsn = own_server(Redis(*settings)).dsn
    messenger = rig.open({"a": f"{dsn}/a", "b": f"{dsn}/b"})

    messenger.dispatch(Probe(1))

    assert messenger.consume("a", "b", until_empty=True) == 1
    [warning] = caplog.messages
    assert advice in warning


@pytest.mark.parametrize("kind", [Redis, Valkey])
def test_nothing_is_confirmed_until_a_replica_has_it(rig, replicated, kind):
    primary, replica = replicated(kind)
    messenger = open_on(rig, primary, send_timeout=0.3)
    bound = rig.open({"in": rig.exchange({"in": ["#"]}, send_timeout=0.3) | {"dsn": primary.dsn}})
    careless = open_on(rig, primary, durable=False)

    replica.signal_all(signal.SIGSTOP)

    with pytest.raises(TransportError, match="no replica has confirmed"):
        messenger.dispatch(Probe(1))
    with pytest.raises(TransportError, match="no replica has confirmed"):
        messenger.dispatch(Probe(2), DelayStamp(60_000))
    with pytest.raises(TransportError, match="no replica has confirmed"):
        bound.setup_transports()
    assert error_of_sending(careless) is None
    replica.signal_all(signal.SIGCONT)
    wait_until(lambda: error_of_sending(messenger) is None)


def test_a_replica_is_awaited_on_a_server_that_forbids_info(rig, replicated):
    primary, replica = replicated()
    primary.connect().execute_command("ACL SETUSER app on >secret ~* +@all -@dangerous")
    dsn = primary.dsn.replace("//", "//app:secret@")
    messenger = rig.open({"work": f"{dsn}?send_timeout=1"})
    messenger.dispatch(Probe(1))

    replica.signal_all(signal.SIGSTOP)

    assert "no replica has confirmed" in str(error_of_sending(messenger))


def test_a_send_that_awaits_a_replica_is_one_round_trip(rig, replicated, monkeypatch):
    messenger = open_on(rig, replicated()[0])
    messenger.dispatch(Probe(0))
    trips, call = [], Line.call

    def record(line, *commands):
        trips.append([command[0] for command in commands])
        return call(line, *commands)

    monkeypatch.setattr(Line, "call", record)
    monkeypatch.setattr("bridge.transports.redis.writer._AWAIT_REPLICA", ("WAIT", 1, 20_000))
    for number in range(200):
        messenger.dispatch(Probe(number))

    assert trips == [["EVAL", "WAIT"]] * 200


def test_a_primary_that_lost_its_replica_takes_nothing_even_after_a_restart(rig, replicated):
    primary, replica = replicated()
    open_on(rig, primary).dispatch(Probe(1))

    replica.kill()
    await_replicas(primary, 0)
    before_restart = error_of_sending(open_on(rig, primary))
    primary.restart()
    messenger = open_on(rig, primary)
    after_restart = error_of_sending(messenger)

    assert type(before_restart) is TransportError
    assert f"DEL {rig.name('work')}__replicated" in str(after_restart)
    assert messenger.consume(until_empty=True) == 1
    primary.connect().delete(f"{rig.name('work')}__replicated")
    assert error_of_sending(messenger) is None


def test_a_failed_message_is_kept_until_its_parked_copy_is_safe(rig, replicated, caplog):
    primary, replica = replicated()
    work = rig.queue("work") | {"dsn": primary.dsn, "retry_strategy": {"max_retries": 0}}
    messenger = rig.open({"work": work})
    messenger.dispatch(Probe(1, failures=1))
    replica.kill()
    await_replicas(primary, 0)

    with running(messenger):
        wait_until(lambda: "lost its last replica" in caplog.text)
        assert len(stored(messenger)) == 1
        replica.start()
        wait_until(lambda: not stored(messenger))

    assert failures(open_on(rig, replica))


def test_a_promoted_replica_works_alone_until_it_has_had_a_replica(rig, replicated):
    old, new = replicated()
    open_on(rig, old).dispatch(Probe(1))

    new.connect().replicaof("NO", "ONE")
    assert error_of_sending(open_on(rig, new)) is None

    old.connect().replicaof("127.0.0.1", new.port)
    await_replicas(new, 1)
    open_on(rig, new).dispatch(Probe(2))
    old.kill()
    await_replicas(new, 0)
    assert "lost its last replica" in str(error_of_sending(open_on(rig, new)))


def test_a_failover_from_a_primary_that_was_cut_off_loses_nothing_confirmed(rig, own_server):
    primary = own_server(Redis(*QUICK_SYNC))
    link = rig.enter_context(Proxy(primary.port))
    replica = own_server(Redis("--replicaof", "127.0.0.1", link.port))
    await_replicas(primary, 1)
    sentinel = own_server(Sentinel(primary))
    wait_until(lambda: sentinel.connect().sentinel_slaves("main"))
    messenger = rig.open({"work": f"{sentinel.dsn}?sentinel_master=main&send_timeout=1"})
    messenger.dispatch(Probe(1))

    with link.stalled():
        with pytest.raises(TransportError):
            messenger.dispatch(Probe(2))
        primary.kill()
        wait_until(lambda: sentinel.connect().sentinel_master("main")["port"] == replica.port)
    messenger.dispatch(Probe(3))
    messenger.consume(until_empty=True)

    assert rig.numbers() == [1, 3]
