"""`lint` across services, `graph` and `asyncapi`."""

import json
from textwrap import dedent, indent

import jsonschema
import pytest
import yaml

from tests.support.projects import ROOT, run, write
from tests.support.servers import CONDA_PREFIX

HEAD = """
import enum
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Literal
from uuid import UUID
from marshmallow import Schema, fields
from pydantic import AwareDatetime, BaseModel, Field, field_validator
from bridge import NamedMessage, NamedModel, handler

class Kind(enum.Enum):
    gift = "gift"
    sale = "sale"

class Line(BaseModel):
    unit_price: float
    parts: "list[Line]" = []

class WholeLine(BaseModel):
    unit_price: int

class Card(BaseModel):
    via: Literal["card"]

class Cash(BaseModel):
    via: Literal["cash"]
"""
MARSHMALLOW = "marshmallow_schema = Schema.from_dict({'order_id': fields.%s})\norder_id: object"


def messages(bodies, *, handled):
    """Both services call their module `app`, as real ones do."""
    text = HEAD
    for name, body in bodies.items():
        title, is_plain = name.title(), "marshmallow" in body or "upgrade" in body
        text += f"@dataclass\nclass {title}(NamedMessage):\n" * is_plain
        text += f"class {title}(NamedModel):\n" * (not is_plain)
        text += indent(f"message_name = 'shop.{name}'\n{dedent(body)}\n", "    ")
        text += f"@handler\ndef on_{name}(message: {title}): ...\n" * handled
    return text


def services(folder, writes, reads, *, keys=("shop.#",), producer=None, consumer=None):
    exchange = {"exchange": {"name": "events", "type": "topic"}}
    queues = {"queues": {"billing": {"binding_keys": list(keys)}}}
    dsn = {"dsn": "%env(NOT_SET)%"}
    shop = {"transports": {"out": dsn | {"options": exchange} | (producer or {})}}
    billing = {"transports": {"in": dsn | {"options": exchange | queues} | (consumer or {})}}
    shop |= {"routing": {"app.*": "out"}}
    billing |= {"subscribers": ["app"]}
    files = {
        "shop/app.py": messages(writes, handled=False),
        "shop/messenger.yaml": json.dumps({"messenger": shop}),
        "billing/app.py": messages(reads, handled=True),
        "billing/messenger.yaml": json.dumps({"messenger": billing}),
    }
    return write(folder, files)


def lint(folder, *flags, status):
    files = "shop/messenger.yaml", "billing/messenger.yaml"
    return run(folder, "messenger", "lint", *files, *flags, status=status)


#: What the producer writes, what the consumer reads, and the complaint.
PAIRS = {
    "missing": ("a: int", "a: int\nb: int", "b: Field required"),
    "nullable": ("a: int | None", "a: int", "not None"),
    "text": ("a: str", "a: int", "valid integer"),
    "uuid": ("a: str", "a: UUID", "valid UUID"),
    "member": ("a: Kind", "a: Literal['gift']", "not 'sale'"),
    "nested": ("a: list[Line]", "a: list[WholeLine]", "a.0.unitPrice"),
    "union": ("a: Card | Cash", "a: Card", "not 'cash'"),
    "mapping": ("a: dict[str, float]", "a: dict[str, int]", "fractional"),
    "moment": ("a: datetime", "a: date", "zero time"),
    "cents": ("a: Decimal", "a: int", "valid integer"),
    "loaded": ("order_id: str", MARSHMALLOW % "Integer()", "Not a valid integer"),
    "dumped": (MARSHMALLOW % "Integer(allow_none=True)", "order_id: int", "not None"),
    "share": ("a: float = Field(ge=0, le=1)", "a: int", "fractional"),
    "zoned": ("a: datetime", "a: AwareDatetime", "timezone"),
    "keyed": ("a: dict[Kind, int]", "a: dict[Literal['gift'], int]", "not 'sale'"),
    "loose": ("a: dict[str, Any]", "a: dict[str, str]", "valid string"),
    "lengthy": ("a: str", "a: str = Field(max_length=10)", "at most 10"),
    "fewer": ("a: int\nb: str", "a: int", None),
    "wider": ("a: int\nb: Kind\nc: UUID", "a: float | None\nb: str\nc: str", None),
    "optional": ("a: int", "a: int\nb: int = 0", None),
    "recursive": ("a: Line\nb: tuple[int, date]", "a: Line\nb: tuple[int, date]", None),
    "narrowed": ("a: str = Field(pattern='^[0-9]{5}$')", "a: int", None),
    "upgraded": (
        "a: int",
        "b: int\n@classmethod\ndef upgrade(cls, old): return {'b': old['a']}",
        None,
    ),
}


def test_lint_finds_what_a_consumer_cannot_read_and_nothing_else(tmp_path):
    writes, reads = ({name: pair[side] for name, pair in PAIRS.items()} for side in (0, 1))

    findings = json.loads(lint(services(tmp_path, writes, reads), "--format=json", status=2))

    for name, (_, _, complaint) in PAIRS.items():
        about = [it for it in findings if f"shop.{name} from shop" in it["text"]]
        if complaint:
            assert any(it["level"] == "error" and complaint in it["text"] for it in about), name
        else:
            assert about == []


def test_lint_finds_a_message_that_no_queue_binds_and_a_binding_that_nothing_matches(tmp_path):
    services(tmp_path, {"placed": "a: int"}, {"placed": "a: int"}, keys=["shop.plaeced"])

    error, warning = lint(tmp_path, status=2).splitlines()

    assert error.startswith("error: shop sends shop.placed with the key 'shop.placed', which no")
    assert error.endswith("The nearest is 'shop.plaeced'.")
    assert warning.startswith("warning: billing binds 'shop.plaeced' to its queue 'billing'")


@pytest.mark.parametrize(
    ("reads", "consumer", "status", "expected"),
    [
        ({"placed": "total: int"}, {}, 0, "shop, billing: the services fit together."),
        ({}, {}, 2, "billing has no class for shop.placed"),
        ({}, {"unknown_messages": "ignore"}, 0, "fit together"),
        ({"placed": "amount: int = 0"}, {}, 2, "warning: billing takes the default for amount"),
        ({"placed": "total: int"}, {"serializer": "messenger.bridge.serializer"}, 2, "serializer:"),
        ({"placed": "total: int"}, {"optons": {}}, 2, "billing/messenger.yaml:1"),
    ],
)
def test_lint_judges_the_consumers_setup(tmp_path, reads, consumer, status, expected):
    services(tmp_path, {"placed": "total: int"}, reads, consumer=consumer)

    assert expected in lint(tmp_path, "--strict", status=status)


def test_lint_finds_classes_in_a_routed_package_and_reports_a_broken_module(tmp_path):
    services(tmp_path, {"placed": "a: str"}, {"placed": "a: int"})
    (tmp_path / "shop/app").mkdir()
    events = (tmp_path / "shop/app.py").rename(tmp_path / "shop/app/events.py")
    write(tmp_path, {"shop/app/__init__.py": "", "shop/app/script.py": "raise SystemExit(9)"})

    assert "billing cannot read shop.placed" in lint(tmp_path, status=2)
    events.write_text(events.read_text() + "1 / 0")
    assert "ZeroDivisionError" in lint(tmp_path, status=2)


def test_a_plain_queue_belongs_to_the_service_that_handles_its_messages(tmp_path):
    plain = {"options": {"queue_name": "jobs"}}
    services(tmp_path, {"placed": "a: str"}, {"placed": "a: int"}, producer=plain, consumer=plain)

    (finding,) = lint(tmp_path, status=2).splitlines()

    assert finding.startswith("error: billing cannot read shop.placed from shop")


@pytest.mark.parametrize("kind", ["str", "str | None"])
def test_lint_says_when_it_could_not_check(tmp_path, kind):
    body = {"placed": f"a: {kind} = Field(pattern='^zq9$')"}

    assert "is not checked" in lint(services(tmp_path, body, body), status=0)


def test_the_graph_shows_gaps_and_keeps_names_as_text(tmp_path):
    services(tmp_path, {"placed": "a: int"}, {}, keys=['x"<b>.#'])

    picture = run(tmp_path, "messenger", "graph", "shop/messenger.yaml", "billing/messenger.yaml")

    assert 'exchange2 -.->|"shop.placed"| gap3' in picture
    assert '-.->|"x#34;#60;b#62;.#35; (no sender)"|' in picture


PARSE = """
const { Parser } = require("@asyncapi/parser");
new Parser().parse(require("fs").readFileSync(process.argv[1], "utf8")).then((result) =>
  console.log(JSON.stringify({
    operations: result.document?.operations().length,
    errors: result.diagnostics.filter((it) => it.severity === 0).map((it) => [it.message, it.path]),
  })));
"""


def parsed_by_the_official_parser(folder, document):
    parser = CONDA_PREFIX / "asyncapi"
    if not parser.is_dir():
        pytest.skip("The AsyncAPI parser is not installed: run scripts/install-servers.sh")
    path = write(folder, {"asyncapi.yaml": document}) / "asyncapi.yaml"
    return json.loads(run(parser, "node", "-e", PARSE, path))


@pytest.mark.parametrize(("service", "operations"), [("shop", len(PAIRS)), ("billing", 1)])
def test_the_official_parser_accepts_every_kind_of_field(tmp_path, service, operations):
    writes, reads = ({name: pair[side] for name, pair in PAIRS.items()} for side in (0, 1))
    reads["tagged"] = "a: Card | Cash = Field(discriminator='via')"
    services(tmp_path, writes, reads)

    document = run(
        *(tmp_path, "messenger", "-c", f"{service}/messenger.yaml", "asyncapi"),
        NOT_SET="amqp://user:s3cret@broker",
    )

    assert "s3cret" not in document
    result = parsed_by_the_official_parser(tmp_path, document)
    assert result == {"operations": operations, "errors": []}


def test_the_document_describes_the_bytes_on_the_wire(tmp_path, testbed):
    text = run(ROOT, "messenger", "-c", "examples/shop/messenger.yaml", "asyncapi")
    shop = testbed.load("examples/shop/messenger.yaml")
    from shop.messages import Decimal, OrderPlaced

    shop.dispatch(OrderPlaced(1, Decimal("9.90"), "PLN"))

    document, (sent,) = yaml.safe_load(text), shop.sent
    components, body = document["components"], json.loads(sent.body)
    assert document["channels"]["shared.shop.order.placed"]["address"] == sent.routing_key
    jsonschema.validate(body, components["messages"]["shop.order.placed.wrapped"]["payload"])
    jsonschema.validate(json.loads(body["payload"]), components["schemas"]["shop.order.placed"])
    assert parsed_by_the_official_parser(tmp_path, text) == {"operations": 2, "errors": []}
