import json

from bridge.publish import Document, Publisher
from bridge.publish.events import Entry, Sync
from bridge.testing.rig import wait_until
from bridge.transports import Packet
from tests.support.apps import failures, into, on_databases, running, stored
from tests.support.servers import Redis

every_target = into("sqlite", "redis", "opensearch")


def insert(catalogue, ids):
    catalogue.sql(f"INSERT INTO product VALUES {', '.join(f'({n}, NULL, 1)' for n in ids)}")


@every_target
def test_an_old_write_does_not_revive_a_deleted_entity(catalogue, servers):
    messenger = catalogue.open(product={"params": {"settings": {"index.gc_deletes": "0s"}}})
    insert(catalogue, [1])
    messenger.consume("publish.events", until_empty=True)
    old = [Packet(it.body, it.headers) for it in stored(messenger, "publish.sync")]
    catalogue.drain()
    assert catalogue.get(1)

    catalogue.sql("DELETE FROM product")
    catalogue.drain()
    assert catalogue.keys() == []
    if "opensearch" in catalogue.target:
        servers("opensearch").call("POST", f"{catalogue.resource}/_forcemerge?max_num_segments=1")
    messenger.transport("publish.sync").send(old)
    assert catalogue.drain() == len(old) > 0

    assert (catalogue.get(1), catalogue.keys(), failures(messenger)) == (None, [], [])
    insert(catalogue, [1])
    catalogue.drain()
    assert catalogue.keys() == ["1"]


@into("opensearch")
def test_searchers_see_no_tombstone_and_a_deleted_index_is_refilled(catalogue, servers):
    search = servers("opensearch")

    def found():
        search.call("POST", f"{catalogue.resource}/_refresh")
        hits = search.call("GET", f"{catalogue.resource}/_search")["hits"]["hits"]
        return [hit["_source"]["id"] for hit in hits]

    catalogue.open()
    insert(catalogue, [1, 2])
    catalogue.drain()
    catalogue.sql("DELETE FROM product WHERE id = 1")
    catalogue.drain()
    assert found() == [2]

    search.call("DELETE", f"{catalogue.resource}-documents")
    catalogue.drain()
    assert found() == [2]


@into("opensearch")
def test_one_rejected_document_is_parked_and_the_rest_go_through(catalogue):
    class Priced(Publisher):
        def documents(self, ids, connection):
            return [Document(n, {"price": "free" if n == 3 else n}) for n in ids]

    strict = {"mappings": {"dynamic": "strict", "properties": {"price": {"type": "integer"}}}}
    messenger = catalogue.open(product={"publisher": Priced, "params": strict})
    catalogue.drain()
    insert(catalogue, range(6))
    catalogue.drain()

    [parked] = failures(messenger)
    assert catalogue.keys() == ["0", "1", "2", "4", "5"]
    assert (parked.delivery.queue, ":3: mapper_parsing" in parked.error) == (
        "publish.sync.error",
        True,
    )


def test_a_target_that_is_down_is_waited_for_and_one_that_is_flushed_is_refilled(
    catalogue, own_server, caplog
):
    server = own_server(Redis())
    catalogue.target = server.dsn
    never = {"dsn": "doctrine://default?queue_name=sync", "retry_strategy": {"max_retries": 0}}
    messenger = catalogue.open(transports={"publish.sync": never})
    server.stop()
    insert(catalogue, range(1200))

    with running(messenger):
        wait_until(lambda: "retry 3" in caplog.text)
        server.start()
        wait_until(lambda: len(catalogue.keys()) == 1200)
        server.connect().flushall()
        wait_until(lambda: len(catalogue.keys()) == 1200)

    assert failures(messenger) == []


@every_target
def test_a_restored_mirror_outranks_what_the_target_holds(catalogue):
    catalogue.open()
    insert(catalogue, [1, 2])
    catalogue.drain()
    catalogue.sql("CREATE TABLE backup AS SELECT * FROM messenger_mirror")
    for price in (2, 3, 4):
        catalogue.sql(f"UPDATE product SET price = {price}")
        catalogue.drain()

    catalogue.sql(
        "DELETE FROM messenger_mirror", "INSERT INTO messenger_mirror SELECT * FROM backup"
    )
    catalogue.sql("UPDATE product SET price = 1", "DELETE FROM messenger_messages")
    catalogue.sql("UPDATE product SET price = 9 WHERE id = 1")
    catalogue.drain()

    assert [catalogue.get(n)["price"] for n in (1, 2)] == [9, 1]


@every_target
def test_the_audit_finds_and_repairs_every_kind_of_drift(catalogue, rig):
    messenger = catalogue.write()
    insert(catalogue, range(1, 1101))
    catalogue.drain()
    assert rig.run("sync:audit").returncode == 0

    catalogue.sql("UPDATE product SET price = 2 WHERE id = 1", "DELETE FROM product WHERE id = 2")
    insert(catalogue, [2000])
    catalogue.sql("DELETE FROM messenger_messages")
    [(epoch,)] = catalogue.sql("SELECT value FROM messenger_mirror_state WHERE name = 'epoch'")
    damage = {3: None, 4: '{"id":0}', 3000: "{}"}
    entries = [Entry(f"{catalogue.resource}:{n}", 5, data) for n, data in damage.items()]
    messenger.publishing.targets["main"].write(
        Sync(catalogue.resource, "main", int(epoch), entries)
    )

    audit = rig.run("sync:audit")
    problems = dict(line.split(":", 1)[1].split(": ") for line in audit.stdout.splitlines()[:-1])
    assert (audit.returncode, sorted(problems)) == (1, ["1", "2", "2000", "3", "3000", "4"])

    assert rig.run("sync:audit", "--repair").returncode == 0
    assert rig.run("sync:audit").returncode == 0
    assert [catalogue.get(n) and catalogue.get(n)["price"] for n in (1, 2, 3, 3000)] == [
        2,
        None,
        1,
        None,
    ]


@on_databases
def test_commands_publish_and_synchronize_again(catalogue, rig):
    insert(catalogue, range(1, 1101))
    messenger = catalogue.write()

    rig.run("publish:trigger-events", "-r", catalogue.resource, "-i", "1, 2")
    catalogue.drain()
    assert catalogue.keys() == ["1", "2"]
    assert "queued 1100 ids" in rig.run("publish:trigger-events").stdout
    catalogue.drain()
    assert (len(catalogue.keys()), rig.run("sync:audit").returncode) == (1100, 0)

    rig.run("sync:data", catalogue.resource, "7")
    rig.run("sync:data")
    sizes = [len(json.loads(it.body)["entries"]) for it in stored(messenger, "publish.sync")]
    assert sizes == [1, 500, 500, 100]
    assert rig.run("sync:new-epoch").returncode == 0
    assert catalogue.drain() > len(sizes)
    row = json.loads(rig.run("debug", "--format", "json").stdout)["events"][0]
    assert (row["event"], row["queue"], row["target"]) == (
        "Entity.product.create",
        "publish.events",
        "main",
    )
