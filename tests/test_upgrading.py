"""What a released version has stored, today's code handles."""

import json
import time

import pytest
import yaml

from bridge import Messenger
from bridge.testing.rig import wait_until
from bridge.worker.failures import Selection
from tests.support.apps import failures, on
from tests.support.release import FORMATS, Release
from tests.support.servers import SERVERS

on_databases = on("sqlite", "postgresql", "mysql")


@pytest.fixture(scope="session", params=FORMATS, ids="format-{}".format)
def release(request, tmp_path_factory):
    return Release(FORMATS[request.param], tmp_path_factory.mktemp("release"))


@on("sqlite", "filesystem", "rabbitmq4-quorum", *SERVERS)
def test_ready_claimed_delayed_parked_and_unrouted_messages_are_handled(rig, release):
    # Everything is in a table of its own, so that the release creates it.
    options = {"table_name": rig.name("messages").replace("-", "_"), "lease": 2}
    work = rig.exchange({"work": ["probe.*"]}, **options) | {"retry_strategy": {"max_retries": 0}}
    transports = {"out": rig.exchange({}, **options), "work": work}
    rig.open(transports)
    release.run(
        rig,
        f"""
        import time
        from bridge.testing.rig import take

        messenger.setup_transports()
        messenger.dispatch(Probe(1, "parked", failures=1))
        messenger.consume("work", limit=1)
        messenger.dispatch(Probe(2, "claimed"))
        take(messenger.transport("work").receiver({rig.name("work")!r}), 1)
        messenger.dispatch(Probe(3, "ready: żółw"))
        messenger.dispatch(Probe(4, "unrouted"), RoutingKeyStamp("other"))
        messenger.dispatch(Probe(5, str(time.time() + 4)), DelayStamp(4000))
        """,
    )

    # The consumer gains a binding for the unrouted one, and retries for the parked one.
    work["options"]["queues"][rig.name("work")]["binding_keys"].append("other")
    messenger = rig.open(transports | {"work": work | {"retry_strategy": {"delay": 10}}})
    [parked] = failures(messenger)
    assert parked.error == "RuntimeError: probe 1 failed"
    messenger.setup_transports()
    for transport in (None, "out"):
        wait_until(lambda only=transport: [*messenger.failures.retry(Selection(transport=only))])
    rig.start("consume", "work")

    wait_until(lambda: len(rig.numbers()) == 5)
    handled = {entry["number"]: entry for entry in rig.entries()}
    assert [handled[n]["text"] for n in range(1, 5)] == [
        "parked",
        "claimed",
        "ready: żółw",
        "unrouted",
    ]
    assert handled[5]["time"] >= float(handled[5]["text"])
    assert failures(messenger, transport="work") == []


@on("rabbitmq", "rabbitmq4")
def test_its_delays_outlast_a_deleted_queue_and_a_rejecting_policy(rig, release, servers, request):
    server = servers(request.node.callspec.params["broker"])
    policy = {"max-length": 8_000_000, "overflow": "reject-publish"}
    server.control("set_policy", rig.name("policy"), rig.name(""), json.dumps(policy))
    messenger = rig.open({"work": rig.queue("work", delay={"exchange_name": rig.name("delays")})})
    messenger.setup_transports()
    release.run(
        rig,
        f"""
        from bridge.transports import Packet

        sender = messenger.source("work").sender
        sent = [sender.pack_new(Probe(number)) for number in range(100)]
        sender.deliver([Packet(it.body, it.headers, 12_800, {rig.name("work")!r}) for it in sent])
        """,
    )
    sent_at = time.time()

    with server.connect() as connection:
        connection.channel().queue_delete(rig.name("work"))
    messenger.setup_transports()
    assert time.time() < sent_at + 12, "the machine is too slow for this test"

    wait_until(lambda: messenger.transport("work").count(rig.name("work")).ready == 100)


@on_databases
def test_the_outbox_is_relayed_and_the_inbox_remembers(rig, release, catalogue):
    catalogue.sql("CREATE TABLE effects (number INTEGER)")
    settings = {
        "connections": {"default": catalogue.dsn},
        "subscribers": ["tests.support.ledger.book"],
        "buses": {"main": {"middleware": ["transaction"]}},
        "routing": {"*": "work"},
        "transports": {
            "work": {"dsn": f"filesystem://{rig.folder}/queues", "outbox": "outbox", "inbox": True},
            "outbox": {"dsn": "doctrine://default", "options": {"queue_name": "outbox"}},
        },
    }
    rig.config.write_text(yaml.safe_dump({"messenger": settings}))
    release.run(
        rig,
        """
        from tests.support.ledger import Booked

        messenger.dispatch(Booked(1, "effects"), MessageIdStamp("first"))
        messenger.consume("outbox", until_empty=True)
        messenger.consume("work", until_empty=True)
        messenger.dispatch(Booked(1, "effects"), MessageIdStamp("first"))
        messenger.dispatch(Booked(2, "effects"))
        """,
    )
    assert catalogue.sql("SELECT number FROM effects") == [(1,)]

    messenger = rig.enter_context(Messenger.from_yaml(rig.config))

    assert messenger.consume("outbox", until_empty=True) == 2
    assert messenger.consume("work", until_empty=True) == 2
    assert catalogue.sql("SELECT number FROM effects ORDER BY number") == [(1,), (2,)]


@on_databases
def test_publishing_goes_on_from_the_stored_triggers_mirror_and_target(rig, release, catalogue):
    product = {"mappings": ["sku"]}
    rig.config.write_text(yaml.safe_dump(catalogue.settings(product=product)))
    release.run(rig, "messenger.publishing.setup()")
    catalogue.sql("INSERT INTO product VALUES (1, 'kept', 1), (2, 'old', 2), (3, 'gone', 3)")
    release.run(rig, "messenger.consume(until_empty=True)")
    catalogue.sql("UPDATE product SET sku = 'new' WHERE id = 2", "DELETE FROM product WHERE id = 3")

    catalogue.open(set_up=False, product=product)
    catalogue.drain()

    by_sku = {
        sku: catalogue.reader.get_by(catalogue.resource, "sku", sku)
        for sku in ("kept", "old", "new", "gone")
    }
    assert {sku: found["id"] for sku, found in by_sku.items() if found} == {"kept": 1, "new": 2}
    assert catalogue.get(3) is None
