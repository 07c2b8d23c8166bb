import csv
import json
from decimal import Decimal

import pytest

from bridge import Messenger
from bridge.importer.chunks import Chunk
from bridge.stamps import TransportNamesStamp
from bridge.testing import Broker
from bridge.testing.rig import wait_until
from tests.importer.conftest import Goods
from tests.support.apps import failures, on, on_all_databases, on_databases, stored
from tests.support.catalogue import Catalogue
from tests.support.servers import Beanstalkd, Postgres

PARTS = "tests.importer.parts"
either_way = pytest.mark.parametrize("transport", [None, "import.goods"], ids=["direct", "queued"])


def numbered(count, name="n"):
    return "sku,name\n" + "".join(f"{number},{name}\n" for number in range(count))


def messenger_of(goods):
    return goods.rig.enter_context(Messenger.from_yaml(goods.rig.config))


@on_all_databases
@either_way
def test_bad_rows_are_set_aside_and_can_be_fixed_and_imported_again(goods, transport):
    goods.configure(transport=transport, steps=[f"{PARTS}.refuse_thirteen"])
    rejects = goods.rig.folder / "rejects.csv"
    lines = [
        "sku;name;qty",
        '1;"a\nb";1',
        "2;=1+1;x",
        "3;c;-1",
        "13;d;1",
        "4;;1",
        ";e;1",
        "5;f",
        "6;g;2",
    ]

    finished = goods.load("\n".join(lines), "--rejects", rejects)

    assert (finished.returncode, goods.rows()) == (1, [("1", "a\nb"), ("6", "g")])
    assert "8 read, 2 stored, 6 rejected" in finished.stdout
    with rejects.open(encoding="utf-8-sig") as file:
        set_aside = list(csv.DictReader(file, delimiter=";"))
    places = {int(row["import_line"]): row["import_column"] for row in set_aside}
    assert (places[4], places[7], places[8], sorted(places)) == (
        "qty",
        "name",
        "sku",
        [*range(4, 10)],
    )
    assert (set_aside[0]["name"], set_aside[2]["import_reason"]) == ("'=1+1", "ValueError: unlucky")

    rejects.write_text(rejects.read_text().replace('"x"', '"5"'))
    assert "1 stored, 5 rejected" in goods.load("", "--file", rejects, "--rejects", rejects).stdout
    assert ("2", "=1+1") in goods.rows()


@on_all_databases
@either_way
def test_the_later_row_wins_and_absent_columns_stay(goods, transport):
    goods.configure(transport=transport, chunk_size=3)

    goods.load("sku,name,qty,is_active\n1,a,1,no\n2,b,1,\n1,c,2,no\n2,d,3,\n2,e,-1,\n3,f,1,no\n")
    assert goods.rows("sku, name, qty, is_active") == [
        ("1", "c", 2, 0),
        ("2", "d", 3, 1),
        ("3", "f", 1, 0),
    ]
    finished = goods.load("sku,price\n1,9.99\n4,1\n")

    assert "1 stored, 1 rejected" in finished.stdout
    assert [(name, price and Decimal(str(price))) for name, price in goods.rows("name, price")] == [
        ("c", Decimal("9.99")),
        ("d", None),
        ("f", None),
    ]


@on_all_databases
def test_the_later_row_wins_in_whatever_order_chunks_arrive(goods):
    goods.configure(transport="import.goods")
    messenger = messenger_of(goods)
    for run, line, name in [(1, 10, "b"), (2, 1, "last"), (1, 9, "a"), (1, 11, "c")]:
        rows = [["1", name], {"sku": f"own {name}", "name": name}]
        chunk = Chunk("goods", run, [line, line + 100], rows, ["sku", "name"])
        messenger.dispatch(chunk, TransportNamesStamp("import.goods"))

    messenger.consume(until_empty=True)

    assert (goods.rows()[0], len(goods.rows())) == (("1", "last"), 5)


@on_databases
def test_several_readers_share_a_queue_with_repeated_keys(goods, rig):
    goods.configure(transport="import.goods", chunk_size=50)
    content = "sku,name\n" + "".join(f"{n % 70},{n}\n" for n in range(7000))

    assert "7000 read, 7000 queued" in goods.load(content, "--group", "QUEUE_WRITERS").stdout
    assert goods.rows() == []
    readers = [rig.start("import", "--group", "QUEUE_READERS") for _ in range(3)]

    assert [reader.wait() for reader in readers] == [0, 0, 0]
    assert dict(goods.rows()) == {str(n % 70): str(n) for n in range(6930, 7000)}


@on_databases
def test_a_reader_killed_in_mid_batch_loses_no_row(goods, rig, servers, monkeypatch):
    gate = rig.folder / "gate"
    gate.touch()
    monkeypatch.setenv("GATE", str(gate))
    queue = rig.queue("rows", lease=2) | {"dsn": servers("redis").dsn}
    goods.configure(
        {"transports": {"rows": queue}}, transport="rows", steps=[f"{PARTS}.wait_at_gate"]
    )
    goods.file.write_text(numbered(2000))
    reader = rig.start("import")
    wait_until(gate.read_text)

    reader.kill()
    gate.unlink()
    assert len(goods.rows()) == 500

    assert rig.run("import", "--group", "QUEUE_READERS").returncode == 0
    assert len(goods.rows()) == 2000


@either_way
def test_a_database_outage_rejects_no_row(rig, own_server, monkeypatch, transport):
    server, gate = own_server(Postgres()), rig.folder / "gate"
    gate.touch()
    monkeypatch.setenv("GATE", str(gate))
    rig.broker = Broker(server.dsn)
    goods = Goods(Catalogue(rig, None))
    queues = {
        "transports": {
            "import.goods": {"dsn": "sqlite:///queue.db", "retry_strategy": {"max_retries": 0}}
        }
    }
    goods.configure(queues, transport=transport, steps=[f"{PARTS}.wait_at_gate"])
    goods.file.write_text(numbered(2000))
    importing = rig.start("import")
    wait_until(gate.read_text)

    server.stop()
    gate.unlink()
    wait_until(lambda: rig.log_of(importing).count("WARNING") >= 3)
    server.start()
    goods.catalogue.engine.dispose()

    assert (importing.wait(), len(goods.rows())) == (0, 2000)


def test_chunks_are_made_to_fit_the_broker(goods, own_server):
    queue = {"transports": {"rows": own_server(Beanstalkd(max_job_bytes=65535)).dsn}}
    goods.configure(queue, transport="rows")

    finished = goods.load(numbered(600, "x" * 500) + "big," + "x" * 70_000)

    assert "601 read, 600 stored, 1 rejected" in finished.stdout
    assert "goods.csv:602: The message makes a job" in finished.stderr


@pytest.mark.parametrize("schema", ["DataclassRow", "ModelRow", "MarshmallowRow"])
def test_a_schema_checks_rows_and_leaves_absent_columns_alone(goods, schema):
    goods.load("sku,name,qty\n1,a,5\n")
    goods.configure(schema=f"{PARTS}.{schema}")
    name = "Name" if schema == "DataclassRow" else "Title"

    finished = goods.load(
        f'SKU,{name},Price,Colour\n1,b,"1,5",red\n2,c,,red\n3,d,cheap,red\n4,,1,red\n'
    )

    assert goods.rows("sku, name, price, qty") == [("1", "b", 1.5, 5), ("2", "c", None, None)]
    assert "goods.csv:4: price: " in finished.stderr
    assert f"goods.csv:5: {name.lower()}: " in finished.stderr
    assert "Ignoring what the schema lacks: colour" in finished.stderr


@on_all_databases
def test_a_step_looks_up_foreign_keys(goods):
    goods.sql("INSERT INTO product VALUES (7, 'reduced', 0)")
    look_up = {"column": "tax_set", "table": "product", "by": "sku", "into": "tax_id"}
    goods.configure(steps=[{"bridge.importer.LookUp": look_up}])

    finished = goods.load("sku,name,Tax Set\n1,a,reduced\n2,b,\n3,c,luxury\n4,d,reduced\n")

    assert goods.rows("sku, tax_id") == [("1", 7), ("2", None), ("4", 7)]
    assert "goods.csv:4: tax_set: product has no row whose sku is 'luxury'" in finished.stderr


def test_localized_columns_reach_a_writer_of_ones_own(goods):
    goods.configure(steps=["bridge.importer.LocalizedColumns"], writer=f"{PARTS}.NamesWriter")

    goods.load("sku,name.de_DE,Name.en_us\n1,Becher,Mug\n2,Topf,\n")

    assert goods.rows() == [("1/de_DE", "Becher"), ("1/en_US", "Mug")]


@on("mysql", "mysql8")
def test_a_clash_on_another_unique_column_overwrites_no_row(goods):
    goods.sql("ALTER TABLE goods ADD UNIQUE (tax_id)")

    finished = goods.load("sku,name,tax_id\n1,a,7\n2,b,7\n")

    assert (finished.returncode, goods.rows()) == (1, [("1", "a")])


@either_way
def test_offset_limit_and_dry_run(goods, transport):
    goods.configure(transport=transport)

    rehearsal = goods.load(numbered(5) + "x,\n", "--dry-run")
    assert (rehearsal.stdout, goods.rows()) == (
        "goods: 6 read, 5 would be stored, 1 rejected.\n",
        [],
    )
    goods.load(numbered(5), "--offset", 1, "--limit", 2)

    assert [sku for sku, _ in goods.rows()] == ["1", "2"]


@on_all_databases
@either_way
def test_only_rows_that_change_raise_events_unless_those_are_off(goods, rig, transport):
    goods.configure({"publish": {"entities": {"goods": None}}}, transport=transport)
    rig.run("publish:setup")
    messenger = messenger_of(goods)

    goods.load(numbered(3))
    goods.load(numbered(3))
    assert len(stored(messenger, "publish.events")) == 3
    goods.load(numbered(5, "other"), "--no-events")

    assert (len(stored(messenger, "publish.events")), goods.rows()[4]) == (3, ("4", "other"))
    assert failures(messenger) == []


def test_importers_run_in_their_declared_order(goods, rig):
    config = json.loads(rig.config.read_text())
    look_up = {"column": "tax_set", "table": "product", "by": "sku", "into": "tax_id"}
    main = config["messenger"]["importers"]["goods"] | {
        "steps": [{"bridge.importer.LookUp": look_up}]
    }
    taxes = {"source": "taxes.csv", "writer": {"table": "product", "key": "id"}, "transport": "t"}
    config["messenger"]["importers"] = {"taxes": taxes, "goods": main}
    rig.config.write_text(json.dumps(config))
    (rig.folder / "taxes.csv").write_text("id,sku\n7,reduced\n")

    assert goods.load("sku,name,tax_set\n1,a,reduced\n").returncode == 0


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"writer": {"table": "gods", "key": ["sku"]}}, "Did you mean 'goods'?"),
        (
            {"writer": {"table": "goods", "key": ["name"]}, "transport": "q"},
            "no unique index on (name)",
        ),
        ({"writer": {"table": "goods"}}, "key: [COLUMN]"),
        ({"source": "gone.csv"}, "No such file"),
        ({"source": None}, "Give --file"),
        ({"schema": "json.JSONDecoder"}, "is no marshmallow schema"),
        ({"steps": ["builtins.print"]}, "must return the row"),
    ],
)
def test_a_wrong_importer_is_explained(goods, settings, fix):
    goods.configure(**settings)

    finished = goods.load(numbered(1))

    assert (finished.returncode, fix in finished.stderr) == (2, True), finished.stderr


@on_all_databases
def test_what_a_schema_makes_still_meets_the_columns_rules(goods):
    kind = "DATETIME" if goods.catalogue.kind == "mysql" else "TIMESTAMP"
    goods.sql(f"ALTER TABLE goods ADD seen_at {kind}")
    goods.load(numbered(3))
    goods.configure(schema=f"{PARTS}.TimedRow", steps=[f"{PARTS}.refuse_thirteen"])
    rows = ["0,2026-03-31T12:00+02:00,1,1", "1,2026-03-31,1.239,1", "2,2026-03-31,1,many"]

    finished = goods.load("\n".join(["sku,seen_at,price,qty", *rows]))

    assert str(goods.rows("seen_at")[0][0]).startswith("2026-03-31 10:00:00")
    assert "price: '1.239' would be rounded" in finished.stderr
    assert "qty: 'many' is not a number" in finished.stderr


@on_all_databases
def test_generated_and_json_columns(goods):
    stored_as = "VIRTUAL" if goods.catalogue.kind == "sqlite" else "STORED"
    goods.sql(f"ALTER TABLE goods ADD twice INTEGER GENERATED ALWAYS AS (qty * 2) {stored_as}")
    goods.sql("ALTER TABLE goods ADD extra JSON")
    source = goods.rig.folder / "goods.jsonl"
    source.write_text('{"sku": "1", "name": "a", "qty": 2, "twice": 9, "extra": {"k": [1.5]}}')

    assert goods.load("", "--file", source).returncode == 0

    [(twice, extra)] = goods.rows("twice, extra")
    assert (twice, json.loads(extra) if isinstance(extra, str) else extra) == (4, {"k": [1.5]})


def test_a_failing_service_rejects_no_row_and_is_not_waited_for_without_end(goods):
    queues = {"transports": {"q": {"dsn": "sqlite:///q.db", "retry_strategy": {"delay": 1}}}}
    goods.configure(queues, transport="q", steps=[f"{PARTS}.time_out"])

    finished = goods.load(numbered(2))

    assert (finished.returncode, "0 rejected. 1 chunks were parked" in finished.stdout) == (1, True)
