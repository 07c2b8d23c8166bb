"""URLs, logins, TLS, and servers that refuse us."""

import re
from pathlib import Path

import pytest
import trustme

from bridge.errors import ConfigError, TransportError, TransportMisconfigured
from bridge.stamps import DelayStamp
from bridge.testing.probe import Probe
from bridge.testing.rig import take, wait_until
from bridge.worker.failures import Selection
from tests.support.apps import local
from tests.support.servers import Redis, Sentinel, Valkey, free_port

HERE = "127.0.0.1:1"


def build(dsn, **transport):
    """Nothing connects."""
    return local(transports={"t": {"dsn": dsn, **transport}}).transport("t")


def documented_permissions():
    manual = (Path(__file__).parents[2] / "docs/redis.md").read_text()
    return re.search(r"~orders\*(.*?)```", manual, re.DOTALL)[1].split()


def with_user(server, *rules):
    server.connect().execute_command("ACL", "SETUSER", "app", "on", ">secret", *rules)
    return server.dsn.replace("//", "//app:secret@")


@pytest.mark.parametrize(
    ("dsn", "expected"),
    [
        (f"rediss://default:pass@{HERE}/0", {"username": "default", "password": "pass", "db": 0}),
        (f"redis://:pass@{HERE}/3/", {"username": None, "password": "pass", "db": 3}),
        (f"redis://{HERE}?db=2&socket_timeout=5", {"db": 2, "socket_timeout": 5}),
        (f"rediss://{HERE}?ssl_cert_reqs=CERT_NONE", {"ssl_cert_reqs": "none"}),
        (f"redis://{HERE}?ssl=true&ssl_cert_reqs=optional", {"ssl_cert_reqs": "required"}),
    ],
)
def test_a_url_for_another_client_means_what_it_does_there(dsn, expected):
    transport = build(dsn)

    settings = transport.client.connection_pool.connection_kwargs
    assert {name: settings[name] for name in expected} == expected
    assert list(transport.topology.queues) == ["messages"]


@pytest.mark.parametrize(
    ("dsn", "transport", "fix"),
    [
        (f"redis://{HERE}/0", {"peer": "symfony"}, r"\?stream=0 or \?dbindex=0"),
        (f"redis://{HERE}/1?dbindex=2", {}, "Keep one"),
        (f"redis://{HERE}?ssl_cert_reqs=required", {}, "Write rediss://"),
        (f"rediss://{HERE}?ssl_cert_reqs=maybe", {}, "required or none"),
        (f"rediss://{HERE}?ssl_ca_certs=/no/such.pem", {}, "no file /no/such.pem"),
    ],
)
def test_a_url_that_could_be_misread_is_refused(dsn, transport, fix):
    with pytest.raises(ConfigError, match=fix):
        build(dsn, **transport)


def test_a_database_in_the_path_is_refused_once_symfony_has_taken_it_for_a_stream(rig, own_server):
    server = own_server(Redis())
    rig.open({"work": f"{server.dsn}/2"}).dispatch(Probe(1))
    assert list(server.connect().info("keyspace")) == ["db2"]

    server.connect().xadd("2", {"message": "from PHP"})

    with pytest.raises(TransportMisconfigured, match=r"\?stream=2 or \?dbindex=2"):
        rig.open({"work": f"{server.dsn}/2"}).dispatch(Probe(2))


def test_a_word_and_a_colon_are_a_user_unless_the_peer_is_symfony(rig, own_server):
    server = own_server(Redis("--requirepass", "word", "--user", "app", "on", "nopass", "+@all"))
    as_user = build(server.dsn.replace("//", "//app:@"))
    as_password = build(server.dsn.replace("//", "//word:@"), peer="symfony")
    rig.callback(as_user.close)
    rig.callback(as_password.close)

    assert as_user.client.acl_whoami() == "app"
    assert as_password.client.acl_whoami() == "default"


def test_auth_is_for_the_sentinels_if_the_primary_has_its_own_password(rig, own_server):
    primary = own_server(Redis())
    sentinel = own_server(Sentinel(primary))
    sentinel.connect().execute_command("ACL SETUSER default >guard")
    with_user(primary, "~*", "+@all")
    dsn = sentinel.dsn.replace("//", "//app:secret@") + "?sentinel_master=main"

    rig.open({"work": f"{dsn}&auth=guard"}).dispatch(Probe(1))

    assert primary.connect().xlen("messages") == 1
    with pytest.raises(TransportMisconfigured):
        rig.open({"work": dsn}).dispatch(Probe(2))


@pytest.fixture
def tls_port(own_server, tmp_path):
    """A server that wants a client certificate, and whose own is for `localhost` only."""
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    pair = tmp_path / "pair.pem"
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pair)
    files = ["--tls-cert-file", pair, "--tls-key-file", pair]
    own_server(Redis("--tls-port", port, "--tls-ca-cert-file", tmp_path / "ca.pem", *files))
    return port


@pytest.mark.parametrize(
    "query",
    [
        "ssl[cafile]=ca.pem&ssl[local_cert]=pair.pem&ssl[verify_peer_name]=0",
        "ssl_ca_certs=ca.pem&ssl_certfile=pair.pem&ssl_keyfile=pair.pem&ssl_check_hostname=false",
        "ssl_cert_reqs=none&ssl_certfile=pair.pem",
    ],
)
def test_messages_travel_over_tls(rig, tls_port, query):
    messenger = rig.open({"work": f"rediss://127.0.0.1:{tls_port}/0?{query}"})

    messenger.dispatch(Probe(1))

    assert messenger.consume(until_empty=True) == 1


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        ("ssl_check_hostname=false", "CERTIFICATE_VERIFY_FAILED"),
        ("ssl_ca_certs=ca.pem", "mismatch"),
    ],
)
def test_a_certificate_that_is_untrusted_or_for_another_host_is_refused(
    rig, tls_port, query, reason
):
    messenger = rig.open({"work": f"rediss://127.0.0.1:{tls_port}?ssl_certfile=pair.pem&{query}"})

    with pytest.raises(TransportMisconfigured, match=reason):
        messenger.dispatch(Probe(1))


@pytest.mark.parametrize("kind", [Redis, Valkey])
def test_the_documented_permissions_are_enough(rig, own_server, caplog, kind):
    server = own_server(kind())
    dsn = with_user(server, f"~{rig.name('*')}", *documented_permissions()) + "/1"
    rig.open({"work": rig.exchange({"work": ["old"]}) | {"dsn": dsn}}).setup_transports()
    messenger = rig.open({"work": rig.exchange({"work": ["#"]}) | {"dsn": dsn}})
    transport, queue = messenger.transport("work"), rig.name("work")
    messenger.dispatch(Probe(1, failures=9))
    messenger.dispatch(Probe(2), DelayStamp(1))
    receiver = rig.receiver(messenger, "work", "work")

    receiver.release([receiver.record_crash(take(receiver, 1)[0])])
    messenger.consume(until_empty=True)
    list(messenger.failures.retry(Selection()))

    assert transport.prune() == [(queue, "old")]
    assert transport.count(queue).ready == 1
    assert transport.age_of_oldest(queue) >= 0
    denied = {
        entry["object"] for entry in server.connect().acl_log() if entry["reason"] == "command"
    }
    assert not {command for command in denied if not command.startswith("client")}


@pytest.mark.parametrize("kind", [Redis, Valkey])
@pytest.mark.parametrize("denied", ["time", "xadd", "eval"])
def test_a_denied_command_is_no_outage(rig, own_server, kind, denied):
    server = own_server(kind())
    rig.open({"work": server.dsn}).dispatch(Probe(1), DelayStamp(1))
    messenger = rig.open({"work": with_user(server, "~*", "+@all", f"-{denied}")})

    with pytest.raises(TransportMisconfigured):
        messenger.dispatch(Probe(2), DelayStamp(int(denied == "time")))
    with pytest.raises(TransportMisconfigured):
        take(messenger.transport("work").receiver("messages"), 1)


@pytest.mark.parametrize("query", ["", "?durable=false"])
def test_cluster_mode_is_refused_before_anything_is_confirmed(rig, own_server, query):
    server = own_server(Redis("--cluster-enabled", "yes", "--cluster-port", free_port()))
    server.connect().execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    messenger = rig.open({"work": server.dsn + query})

    with pytest.raises(TransportMisconfigured, match=r"(?i)cluster"):
        messenger.dispatch(Probe(1))
    wait_until(
        lambda: "cluster_state:ok" in str(server.connect().execute_command("CLUSTER", "INFO"))
    )
    with pytest.raises(TransportMisconfigured, match="cluster mode"):
        messenger.dispatch(Probe(1))
    with pytest.raises(TransportMisconfigured, match="cluster mode"):
        messenger.consume(time_limit=30)


def test_a_database_that_does_not_exist_is_no_outage(rig, own_server):
    with pytest.raises(TransportMisconfigured, match="out of range"):
        rig.open({"work": own_server(Redis()).dsn + "/99"}).dispatch(Probe(1))


@pytest.mark.parametrize("kind", [Redis, Valkey])
@pytest.mark.parametrize(
    "trouble",
    ["CONFIG SET maxmemory 1", "CONFIG SET min-replicas-to-write 1", "REPLICAOF 127.0.0.1 {port}"],
)
def test_trouble_that_passes_is_an_outage(rig, own_server, kind, trouble):
    server = own_server(kind())
    messenger = rig.open({"work": server.dsn})
    messenger.dispatch(Probe(1))

    server.connect().execute_command(*trouble.format(port=server.port).split())

    with pytest.raises(TransportError) as raised:
        messenger.dispatch(Probe(2))
    assert raised.type is TransportError
