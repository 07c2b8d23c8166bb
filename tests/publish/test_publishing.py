import uuid

import pytest
from sqlalchemy import text

from bridge import ConfigError
from bridge.publish import Document, Publisher, Reader, entity_event
from bridge.publish.keys import key_for
from bridge.transports import Packet
from bridge.worker.failures import Selection
from tests.support.apps import failures, into, on, on_all_databases, stored

NO_RETRIES = {
    "publish.events": {
        "dsn": "doctrine://default?queue_name=publish.events",
        "retry_strategy": {"max_retries": 0},
    }
}


def test_keys_are_lowercase_in_scope_and_distinct_in_reference():
    references = ["a", "A", "a b", "a-b", "a%20b", "a:b", "a ", "0", ""]

    assert key_for("product", 42, "DE", "de_DE") == "product:de:de_de:42"
    assert len({key_for("p", reference) for reference in references}) == len(references)
    assert key_for("p", "sku:1") != key_for("p", 1, mapping="sku")


@on_all_databases
def test_the_row_is_the_document_and_an_unchanged_one_causes_no_write(catalogue):
    messenger = catalogue.open()
    catalogue.sql("INSERT INTO product VALUES (1, 'ż😀', 5), (2, 'b', NULL)")
    catalogue.drain()
    assert catalogue.reader.get_many(catalogue.resource, [1, 2, 3]) == {
        1: {"id": 1, "sku": "ż😀", "price": 5},
        2: {"id": 2, "sku": "b", "price": None},
    }

    catalogue.sql(
        "UPDATE product SET price = 6 WHERE id = 1", "UPDATE product SET price = 5 WHERE id = 1"
    )
    messenger.consume("publish.events", until_empty=True)
    assert stored(messenger, "publish.sync") == []

    catalogue.sql("DELETE FROM product WHERE id = 1", "UPDATE product SET id = 3")
    catalogue.drain()
    assert catalogue.keys() == ["3"]


@into("redis")
def test_redis_holds_the_documents_json_under_the_documented_key(catalogue, servers):
    catalogue.open(product={"store": "DE", "locale": "de_DE", "mappings": ["sku:id"]})
    catalogue.sql("INSERT INTO product VALUES (42, 'A-1', 5)")
    catalogue.drain()

    redis, start = servers("redis").connect(), f"kv:{catalogue.resource}:de:de_de"
    assert redis.get(f"{start}:42") == b'{"id":42,"sku":"A-1","price":5}'
    assert redis.get(f"{start}:sku:A-1") == b'{"id":42}'


@on_all_databases
def test_uuid_keys_are_published(catalogue):
    key = uuid.uuid4()
    catalogue.sql(f"CREATE TABLE token (id {catalogue.uuid_type} PRIMARY KEY)")
    catalogue.open(product={"table": "token"})
    catalogue.sql(f"INSERT INTO token VALUES ('{key}')")
    catalogue.drain()

    assert catalogue.get(key) == {"id": str(key)}


class Localized(Publisher):
    subscribed_events = ("Entity.product.*", "Entity.label.*", "pricing.changed")

    def __init__(self):
        self.built = []

    def affected_ids(self, events, connection):
        for event in events:
            is_label = event.message_name.startswith("Entity.label")
            yield from event.values_of("product_id") if is_label else [event.id]

    def documents(self, ids, connection):
        self.built += ids
        for row in connection.execute(text("SELECT * FROM label")).mappings():
            if row["product_id"] in ids:
                data = {"text": row["text"], "length": 1 // len(row["text"])}
                yield Document(row["product_id"], data, "DE", row["locale"], structured_data=row)


@pytest.fixture
def localized(catalogue):
    catalogue.sql(
        "CREATE TABLE label (id INTEGER PRIMARY KEY, product_id INTEGER, locale TEXT, text TEXT)"
    )
    publisher = Localized()
    transports = NO_RETRIES | {"incoming": "in-memory://"}
    catalogue.open(
        entities={"label": None}, product={"publisher": publisher}, transports=transports
    )
    return publisher


@on_all_databases
def test_a_dropped_locale_or_a_moved_child_leaves_nothing_behind(catalogue, localized):
    catalogue.sql(
        "INSERT INTO label VALUES (1, 1, 'de_DE', 'a'), (2, 1, 'en_US', 'b'), (3, 1, 'pl', 'c')"
    )
    catalogue.drain()
    assert catalogue.keys() == ["de:de_de:1", "de:en_us:1", "de:pl:1"]
    assert '"locale":"pl"' in str(catalogue.sql("SELECT structured_data FROM messenger_mirror"))

    catalogue.sql("DELETE FROM label WHERE id = 2", "UPDATE label SET product_id = 2 WHERE id = 3")
    catalogue.drain()

    assert catalogue.keys() == ["de:de_de:1", "de:pl:2"]


def test_many_events_for_one_entity_build_it_once(catalogue, localized):
    pipeline = catalogue.messenger.publishing.pipelines[catalogue.resource]

    pipeline.handle([entity_event("product", action, 1) for action in ("create", "update") * 9])

    assert localized.built == [1]


def test_a_message_from_another_application_needs_no_class(catalogue, localized):
    catalogue.messenger.transport("incoming").send(
        [Packet(b'{"id":7}', {"type": "pricing.changed"})]
    )

    catalogue.drain()

    assert localized.built == [7]


@on_all_databases
def test_one_entity_that_cannot_be_built_is_parked_alone(catalogue, localized):
    rows = ", ".join(f"({n}, {n}, 'pl', '{'' if n == 5 else 'x'}')" for n in range(20))
    catalogue.sql(f"INSERT INTO label VALUES {rows}")
    catalogue.drain()

    assert len(catalogue.keys()) == 19
    assert ["ZeroDivisionError" in it.error for it in failures(catalogue.messenger)] == [True]


def test_handle_bulk_gets_the_events_of_each_name(catalogue):
    calls = []

    class OnlyCreated(Publisher):
        def handle_bulk(self, events, event_name):
            calls.extend([event_name] * len(events))
            if event_name.endswith("create"):
                self.publish(event.id for event in events)

    messenger = catalogue.open(product={"publisher": OnlyCreated, "queue": "publish.own"})
    catalogue.sql(
        "INSERT INTO product VALUES (1, 'a', 1), (2, 'a', 1)", "UPDATE product SET price = 2"
    )
    assert (len(stored(messenger, "publish.own")), stored(messenger, "publish.events")) == (4, [])
    catalogue.drain()

    assert calls == ["Entity.product.create"] * 2 + ["Entity.product.update"] * 2
    assert catalogue.keys() == ["1", "2"]


@on_all_databases
def test_keys_can_be_swapped_even_when_only_one_side_is_heard_of(catalogue):
    messenger = catalogue.open(product={"key_suffix_column": "sku"}, transports=NO_RETRIES)
    catalogue.sql("INSERT INTO product VALUES (1, 'a', 1), (2, 'A', 2)")
    catalogue.drain()

    catalogue.sql("UPDATE product SET sku = CASE id WHEN 1 THEN 'A' ELSE 'a' END")
    messenger.consume("publish.events", limit=1)
    messenger.consume("publish.sync", until_empty=True)

    assert (catalogue.get("a")["id"], catalogue.get("A")["id"], failures(messenger)) == (2, 1, [])


def test_a_lasting_collision_is_parked_and_takes_nothing(catalogue):
    messenger = catalogue.open(product={"mappings": ["sku"]}, transports=NO_RETRIES)
    catalogue.sql("INSERT INTO product VALUES (2, 'a', 1)")
    catalogue.drain()
    catalogue.sql("INSERT INTO product VALUES (1, 'a', 1)")
    catalogue.drain()

    assert catalogue.reader.get_by(catalogue.resource, "sku", "a")["id"] == 2
    assert "sku:a, which 2 has" in failures(messenger)[0].error

    catalogue.sql("UPDATE product SET sku = 'b' WHERE id = 2")
    list(messenger.failures.retry(Selection()))
    catalogue.drain()
    assert catalogue.keys() == ["1", "2", "sku:a", "sku:b"]


@on("postgresql")
def test_queues_on_another_broker_are_reached_through_the_outbox(catalogue, rig, servers):
    elsewhere = {name: rig.queue(name) | {"dsn": servers("redis").dsn} for name in ("e", "s")}
    messenger = catalogue.open(product={"queue": "e", "queue_group": "s"}, transports=elsewhere)
    catalogue.sql("INSERT INTO product VALUES (1, 'a', 1)")

    messenger.consume("publish.outbox", until_empty=True)
    assert len(stored(messenger, "e")) == 1
    catalogue.drain()

    assert catalogue.keys() == ["1"]


class ForgetsAffectedIds(Publisher):
    subscribed_events = ("Entity.stock.*",)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"product": {"target": "mian"}}, "Did you mean 'main'"),
        ({"product": {"publisher": ForgetsAffectedIds}}, "listed under `entities:`"),
        (
            {"product": {"publisher": ForgetsAffectedIds}, "entities": {"stock": None}},
            "affected_ids",
        ),
        ({"product": {"publisher": "collections.Counter"}}, "must inherit"),
        ({"entities": {"product": [{"column": "a", "operator": "="}]}}, "'operator' cannot be"),
    ],
)
def test_a_mistake_in_the_section_is_explained(catalogue, settings, reason):
    with pytest.raises(ConfigError, match=reason):
        catalogue.open(**settings)


@on_all_databases
def test_numeric_keys_and_loosely_typed_values_are_published(catalogue):
    extra = {"sqlite": "TIMESTAMP", "postgresql": "INTEGER", "mysql": "INTEGER(5) ZEROFILL"}
    catalogue.sql(
        f"CREATE TABLE odd (id NUMERIC(10, 0) PRIMARY KEY, shop_id {extra[catalogue.kind]})"
    )
    catalogue.open(product={"table": "odd"})

    catalogue.sql("INSERT INTO odd VALUES (5, 7)")
    catalogue.drain()

    assert catalogue.get(5)["shop_id"] == 7


@on("mysql", "mysql8")
def test_a_set_is_published_in_one_order(catalogue):
    catalogue.sql("ALTER TABLE product ADD tags SET('a', 'b', 'c', 'd', 'e', 'f')")
    catalogue.open()
    catalogue.sql("INSERT INTO product VALUES (1, 'a', 1, 'a,b,c,d,e,f')")
    catalogue.drain()

    assert catalogue.get(1)["tags"] == list("abcdef")


@on_all_databases
def test_a_swapped_table_and_an_added_column_are_followed(catalogue):
    publishing = catalogue.open().publishing
    catalogue.sql("INSERT INTO product VALUES (1, 'a', 1)")
    catalogue.drain()

    catalogue.sql("ALTER TABLE product RENAME TO product_old")
    catalogue.sql("CREATE TABLE product (id INTEGER PRIMARY KEY, sku VARCHAR(40), price INTEGER)")
    with pytest.raises(ConfigError, match="publish:setup"):
        catalogue.drain()
    publishing.setup()
    catalogue.sql("ALTER TABLE product ADD color TEXT")
    publishing.setup()
    catalogue.sql("INSERT INTO product VALUES (1, 'b', 2, 'red')")
    catalogue.drain()

    assert catalogue.get(1) == {"id": 1, "sku": "b", "price": 2, "color": "red"}


@on("postgresql", "mysql", "mysql8")
def test_an_id_that_the_mirror_cannot_hold_is_parked(catalogue):
    catalogue.sql("CREATE TABLE page (url VARCHAR(400) PRIMARY KEY)")
    messenger = catalogue.open(product={"table": "page"}, transports=NO_RETRIES)
    catalogue.sql(f"INSERT INTO page VALUES ('{'x' * 300}'), ('home')")
    catalogue.drain()

    assert (catalogue.keys(), len(failures(messenger))) == (["home"], 1)


def test_setup_refuses_a_composite_key_and_warns_of_a_misspelt_ignore(catalogue):
    catalogue.sql("CREATE TABLE link (a INTEGER, b INTEGER, PRIMARY KEY (a, b))")
    installer = catalogue.open(entities={"product": {"ignore": "pirce"}}).publishing.installer

    assert "Did you mean 'price'?" in installer.plan().warnings[0]
    with pytest.raises(ConfigError, match="one integer, text or UUID column"):
        catalogue.open(product={"table": "link"})


def test_a_deleted_sqlite_target_is_refilled(catalogue, rig):
    catalogue.open()
    catalogue.sql("INSERT INTO product VALUES (1, 'a', 1)")
    catalogue.drain()

    for file in rig.folder.glob("target.db*"):
        file.unlink()
    catalogue.drain()

    with Reader(catalogue.target) as reader:
        assert reader.get(catalogue.resource, 1)
