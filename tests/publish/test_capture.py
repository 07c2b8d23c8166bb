import json
import uuid
from contextlib import nullcontext

import pytest
from sqlalchemy import text
from sqlalchemy.orm import Session

from bridge import ConfigError, Subscriber
from bridge.publish import EntityEvent, entity_event, events_disabled
from tests.support.apps import failures, on, on_all_databases

STOCK = "CREATE TABLE stock (id INTEGER PRIMARY KEY, product_id INTEGER, qty INTEGER, note TEXT)"


@pytest.fixture
def watch(catalogue):
    """`watch(entities)` gives a function that runs SQL, and returns the events that it raised."""
    seen = []

    def record(event: EntityEvent):
        seen.append(event)

    def raised(*statements):
        if statements:
            catalogue.sql(*statements)
        seen.clear()
        catalogue.drain()
        assert failures(catalogue.messenger) == []
        return list(seen)

    def watch(**entities):
        catalogue.open(entities=entities, resources={}, subscribers=[record])
        return raised

    return watch


def brief(events):
    return [(event.action, event.id) for event in events]


@on_all_databases
def test_events_carry_id_foreign_keys_and_modified_columns(catalogue, watch):
    catalogue.sql(STOCK)
    raised = watch(stock=None)

    assert raised(
        "INSERT INTO stock VALUES (1, 7, 5, 'a')",
        "UPDATE stock SET product_id = NULL, note = 'A'",
        "UPDATE stock SET qty = qty",
        "UPDATE stock SET id = 2",
        "DELETE FROM stock",
    ) == [
        entity_event("stock", "create", 1, foreign_keys={"product_id": 7}),
        entity_event("stock", "update", 1, foreign_keys={"product_id": None},
                     old_foreign_keys={"product_id": 7}, modified_columns=["product_id", "note"]),
        entity_event("stock", "update", 2, old_id=1, foreign_keys={"product_id": None},
                     old_foreign_keys={"product_id": None}, modified_columns=["id"]),
        entity_event("stock", "delete", 2, foreign_keys={"product_id": None}),
    ]  # fmt: skip


@on_all_databases
def test_a_rolled_back_change_raises_nothing(catalogue, watch):
    raised = watch(product=None)

    with catalogue.engine.connect() as connection:
        connection.execute(text("INSERT INTO product VALUES (1, 'a', 1)"))

    assert raised() == []


@on_all_databases
def test_text_uuid_and_composite_keys_and_awkward_names(catalogue, watch):
    quote = catalogue.engine.dialect.identifier_preparer.quote
    uuid_type, key = catalogue.uuid_type, str(uuid.uuid4())
    catalogue.sql(
        f"CREATE TABLE {quote('order')} (code VARCHAR(40) PRIMARY KEY, {quote('it s')} JSON)",
        f"CREATE TABLE token (id {uuid_type} PRIMARY KEY)",
        "CREATE TABLE link (a INTEGER, b VARCHAR(9), PRIMARY KEY (a, b))",
    )
    raised, awkward = watch(order=None, token=None, link=None), "ż\"\\' :x"
    with catalogue.engine.begin() as connection:
        connection.execute(text(f"INSERT INTO {quote('order')} VALUES (:c, '1')"), {"c": awkward})

    events = raised(
        f"UPDATE {quote('order')} SET {quote('it s')} = '2'",
        f"INSERT INTO token VALUES ('{key}')",
        "INSERT INTO link VALUES (1, 'x')",
    )

    assert [event.id for event in events] == [awkward, awkward, key, None]
    assert (events[1].modified_columns, events[3].foreign_keys) == (["it s"], {"a": 1, "b": "x"})


@on_all_databases
@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("qty", [1, 2, 3, 4]),
        ({"column": "qty", "value": 0}, [1, 2]),
        ({"column": "qty", "operator": "==", "value": "7"}, [3]),
        ({"column": "qty", "operator": "!==", "value": 5}, [1, 2, 3, 4]),
        ({"column": "qty", "operator": "<", "value": 5}, [1, 2]),
        ({"column": "qty", "operator": "<=", "value": 5}, [1, 2, 3, 4]),
        ({"column": "qty", "operator": ">", "value": 5}, [3]),
        ({"column": "qty", "operator": ">=", "value": 8}, []),
        ({"column": "qty", "operator": "===", "value": None}, [4]),
        ({"column": "*", "operator": ">", "value": 6}, [3, 6]),
        ({"column": "*", "operator": "===", "value": "it's"}, [5]),
    ],
)
def test_a_rule_holds_for_the_new_or_the_old_value(catalogue, watch, rule, expected):
    catalogue.sql(
        STOCK,
        *(f"INSERT INTO stock VALUES ({n}, 1, {0 if n == 2 else 5}, '')" for n in range(1, 7)),
    )
    changes = ["qty = 0", "qty = 5", "qty = 7", "qty = NULL", "note = 'it''s'", "product_id = 9"]

    events = watch(stock=[rule])(
        *(f"UPDATE stock SET {change} WHERE id = {n}" for n, change in enumerate(changes, 1))
    )

    assert [event.id for event in events] == expected


@on("postgresql")
@pytest.mark.parametrize(
    ("entities", "reason"),
    [
        ({"prodcut": None}, "no table 'prodcut'"),
        ({"product": ["pirce"]}, "Did you mean 'price'"),
        ({"product": [{"column": "price", "value": "cheap"}]}, "cannot be compared with 'cheap'"),
        ({"visit": [{"column": "day", "value": "soon"}]}, "does not fit"),
    ],
)
def test_a_wrong_rule_is_refused_before_it_can_break_a_write(catalogue, watch, entities, reason):
    catalogue.sql("CREATE TABLE visit (id INTEGER PRIMARY KEY, day DATE)")

    with pytest.raises(ConfigError, match=reason):
        watch(**entities)


@on_all_databases
@pytest.mark.parametrize(
    ("scope", "expected"),
    [((), []), (("stock",), [1, 11]), (("product", [1]), [11, 5])],
)
def test_events_can_be_disabled_for_a_block(catalogue, watch, scope, expected):
    catalogue.sql(STOCK)
    raised = watch(product=None, stock=None)

    with Session(catalogue.engine) as session, session.begin():
        with events_disabled(session, *scope):
            with events_disabled(session):
                session.execute(text("INSERT INTO product VALUES (2, 'b', 1)"))
            session.execute(text("INSERT INTO product VALUES (1, 'a', 1), (11, 'c', 1)"))
            session.execute(text("INSERT INTO stock VALUES (5, 1, 1, '')"))
        session.execute(text("INSERT INTO product VALUES (99, 'd', 1)"))

    assert [event.id for event in raised()] == [*expected, 99]


@on_all_databases
@pytest.mark.parametrize("end", ["commit", "rollback", "error"])
def test_disabling_never_outlives_its_transaction(catalogue, watch, end):
    raised = watch(product=None)

    with catalogue.engine.connect() as connection:
        failing = pytest.raises(Exception, match="nowhere") if end == "error" else nullcontext()
        with failing, events_disabled(connection):
            if end == "error":
                connection.execute(text("SELECT * FROM nowhere"))
            getattr(connection, end)()
            assert brief(raised("INSERT INTO product VALUES (1, 'a', 1)")) == [("create", 1)]
        connection.rollback()
        connection.execute(text("INSERT INTO product VALUES (2, 'a', 1)"))
        connection.commit()

    assert brief(raised()) == [("create", 2)]


def test_a_subscriber_can_name_events_and_they_can_be_raised_by_hand(catalogue):
    seen = []

    class OnDelete(Subscriber):
        @classmethod
        def handled_messages(cls):
            yield "Entity.product.del*"

        def __call__(self, event):
            seen.append(event.id)

    messenger = catalogue.open(subscribers=[OnDelete], product={"queue": "publish.products"})
    catalogue.sql("INSERT INTO product VALUES (1, 'a', 1)", "DELETE FROM product")
    messenger.dispatch(entity_event("product", "delete", 7))
    catalogue.drain()

    assert (seen, failures(messenger)) == ([1, 7], [])


@on("postgresql")
def test_truncate_raises_deletes(catalogue, watch):
    catalogue.sql("INSERT INTO product VALUES (1, 'a', 1), (2, 'b', 1)")

    assert brief(watch(product=None)("TRUNCATE product")) == [("delete", 1), ("delete", 2)]


def test_the_replace_of_sqlite_raises_deletes_and_an_upsert_does_not(catalogue, watch):
    catalogue.sql(
        "CREATE UNIQUE INDEX by_sku ON product (sku COLLATE NOCASE)",
        "INSERT INTO product VALUES (1, 'a', 1), (2, 'b', 1)",
    )
    raised = watch(product=None)
    upsert = "INSERT INTO product VALUES (9, 'b', 5) ON CONFLICT DO UPDATE SET price = 5"

    assert brief(raised("REPLACE INTO product VALUES (3, 'A', 1)")) == [
        ("delete", 1),
        ("create", 3),
    ]
    assert raised("INSERT OR IGNORE INTO product VALUES (4, 'b', 1)") == []
    assert brief(raised(upsert)) == [("update", 2)]
    assert brief(raised("UPDATE OR REPLACE product SET sku = 'b' WHERE id = 3")) == [
        ("delete", 2),
        ("update", 3),
    ]


@on("mysql", "mysql8")
def test_setup_warns_of_the_cascades_that_mysql_hides(catalogue, rig):
    cascade = "FOREIGN KEY (product_id) REFERENCES product (id) ON DELETE CASCADE"
    catalogue.sql(f"{STOCK[:-1]}, {cascade})")
    catalogue.write(entities={"stock": None})

    assert "stock.product_id cascades" in rig.run("publish:setup").stderr


@on_all_databases
def test_setup_prints_checks_updates_and_removes(catalogue, rig):
    catalogue.rig.config.write_text(json.dumps(catalogue.settings()))
    assert rig.run("publish:setup", "--check").returncode == 1

    catalogue.sql(*filter(str.strip, rig.run("publish:setup", "--sql").stdout.split(";\n\n")))
    assert rig.run("publish:setup", "--check").returncode == 0

    catalogue.sql("ALTER TABLE product ADD COLUMN color TEXT")
    refused = rig.run("consume", "--all")
    assert (refused.returncode, "triggers of product are missing" in refused.stderr) == (2, True)
    assert rig.run("publish:setup").returncode == 0
    catalogue.sql("INSERT INTO product VALUES (1, 'a', 1, 'red')")

    assert rig.run("publish:setup", "--remove").returncode == 0
    catalogue.sql("DELETE FROM product")
    events = catalogue.open(set_up=False).transport("publish.events").count("publish.events")
    assert events.ready == 1


@on_all_databases
def test_a_watched_column_can_be_dropped_without_breaking_a_write(catalogue):
    catalogue.open()
    catalogue.sql("INSERT INTO product VALUES (1, 'a', 1)")

    catalogue.open(entities={"product": {"ignore": ["price"]}})
    catalogue.sql("UPDATE product SET sku = 'b', price = 2")
    catalogue.sql("ALTER TABLE product DROP COLUMN price", "UPDATE product SET sku = 'c'")
    catalogue.open(set_up=False)
    catalogue.drain()

    assert catalogue.get(1) == {"id": 1, "sku": "c"}
