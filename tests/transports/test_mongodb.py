import pymongo
import pytest

from bridge.errors import ConfigError
from bridge.testing.probe import Probe
from bridge.testing.rig import wait_until
from bridge.transports import Packet
from bridge.transports.mongodb import connecting
from tests.support.apps import local, on, running
from tests.support.servers import MongoDb


class ReplicaSet(MongoDb):
    def command(self):
        return [*super().command(), "--replSet", "rs"]


def test_a_dsn_that_reads_from_a_majority_or_a_secondary_loses_no_claim(rig, own_server):
    server = own_server(ReplicaSet())
    with pymongo.MongoClient(server.dsn, directConnection=True) as client:
        members = [{"_id": 0, "host": f"127.0.0.1:{server.port}"}]
        client.admin.command("replSetInitiate", {"_id": "rs", "members": members})
        wait_until(lambda: client.admin.command("hello")["isWritablePrimary"])
    reading = "readConcernLevel=majority&readPreference=secondary&readPreferenceTags=use:reports"
    messenger = rig.open({"work": f"{server.dsn}?replicaSet=rs&{reading}"})
    for number in range(20):
        messenger.dispatch(Probe(number))

    messenger.consume(until_empty=True)

    assert rig.numbers() == list(range(20))


@on("mongodb")
def test_a_poll_reads_no_delayed_message(rig):
    messenger = rig.open({"work": rig.queue("work", database=rig.name("db"))})
    messenger.transport("work").send([Packet(b"{}", {}, 3_600_000) for _ in range(1000)])
    with messenger.transport("work").collection() as messages:
        database = messages.database
    database.command("profile", 2)

    assert rig.receiver(messenger, "work", "work").receive(1, 0) == []

    queries = list(database["system.profile"].find({"op": "query"}))
    assert queries
    assert sum(query["keysExamined"] + query["docsExamined"] for query in queries) < 10


@on("mongodb")
def test_a_collection_that_is_dropped_under_a_worker_gets_its_index_back(rig):
    messenger = rig.open({"work": rig.queue("work", collection_name=rig.name("messages"))})
    sender = rig.open({"work": rig.queue("work", collection_name=rig.name("messages"))})
    with running(messenger):
        sender.dispatch(Probe(1))
        wait_until(rig.numbers)

        with sender.transport("work").collection() as messages:
            messages.drop()
        sender.dispatch(Probe(2))
        wait_until(lambda: 2 in rig.numbers())

    assert len(messages.index_information()) == 2


def test_the_url_of_atlas_reaches_the_driver_whole(monkeypatch):
    dsn = (
        "mongodb+srv://app:p%40ss@cluster0.example.invalid/"
        "?retryWrites=true&w=majority&appName=Cluster0"
    )

    def show_url(url, **settings):
        raise LookupError(url)

    monkeypatch.setattr(connecting, "MongoClient", show_url)
    transport = local(transports={"t": f"{dsn}&lease=10"}).transport("t")

    with pytest.raises(LookupError) as raised:
        transport.setup()

    assert raised.value.args == (dsn,)
    assert transport.address.startswith("mongodb+srv://cluster0.example.invalid/messenger/")


@pytest.mark.parametrize(
    "hosts", ["a.example.invalid:27017", "a.example.invalid,b.example.invalid"]
)
def test_an_srv_url_with_a_port_or_two_hosts_is_refused_at_load(hosts):
    with pytest.raises(ConfigError, match="one host name and no port"):
        local(transports={"t": f"mongodb+srv://{hosts}/db"}).transport("t")
