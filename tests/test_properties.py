"""Seeded property tests: the same examples on every run."""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from urllib.parse import quote
from uuid import UUID

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bridge import ConfigError, Envelope, NamedMessage
from bridge import headers as names
from bridge.config.placeholders import Placeholders
from bridge.errors import UndecodableMessage
from bridge.routing.topics import Bindings
from bridge.serializer import BridgeSerializer, MessageCatalog, SymfonySerializer
from bridge.transports import Dsn, Packet, TransportContext
from bridge.transports.factory import create_transport
from tests.support.apps import Ping, failures, local, on
from tests.support.servers import SERVERS


def seeded(examples):
    checks = list(HealthCheck)
    return settings(
        derandomize=True, max_examples=examples, deadline=None, suppress_health_check=checks
    )


def glued(*pieces):
    """Text from the pieces that a parser cares about, and any others."""
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=12).map("".join)


ANY_TEXT = st.text(st.characters(exclude_categories=()), max_size=30)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | ANY_TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(ANY_TEXT, inner, max_size=3),
    max_leaves=6,
)
STAMP_FIELDS = ["retryCount", "redeliveredAt", "busName", "originalReceiverName", "exceptionClass"]
STAMPS = st.lists(st.dictionaries(st.sampled_from(STAMP_FIELDS), JSON), max_size=2).map(json.dumps)
OUR_HEADERS = sorted(it for name, it in vars(names).items() if name.isupper())
HEADERS = st.dictionaries(
    st.sampled_from([*OUR_HEADERS, "x-death", "CC", "BCC"]) | ANY_TEXT, JSON | STAMPS, max_size=4
)
BODIES = st.binary() | JSON.map(json.dumps).map(str.encode)


@dataclass(frozen=True)
class Part:
    unit_price: Decimal
    by_name: dict[str, int]


@dataclass(frozen=True)
class Everything(NamedMessage):
    message_name = "test.everything"

    some_text: str
    a_number: int
    ratio: float | None
    raw: bytes
    key: UUID
    at: datetime
    parts: list[Part]


@pytest.fixture(params=[SymfonySerializer, BridgeSerializer])
def serializer(request):
    catalog = MessageCatalog()
    catalog.add(Everything)
    return request.param(catalog)


@seeded(150)
@given(
    st.builds(
        Everything,
        ratio=st.none() | st.floats(allow_nan=False, allow_infinity=False),
        at=st.datetimes(timezones=st.none() | st.just(UTC)),
        parts=st.lists(st.builds(Part, st.decimals(allow_nan=False, allow_infinity=False))),
    )
)
def test_any_valid_message_reads_back_equal(serializer, message):
    assert serializer.decode(*serializer.encode(Envelope(message))).message == message


@seeded(300)
@given(BODIES, HEADERS, st.booleans())
def test_any_bytes_are_a_message_or_undecodable(serializer, body, headers, is_named):
    if is_named:
        headers = headers | {"type": "test.everything"}
        if isinstance(serializer, BridgeSerializer):
            body = json.dumps(
                {"type": "test.everything", "payload": body.decode("latin-1")}
            ).encode()

    with pytest.raises(UndecodableMessage):
        serializer.decode(body, headers)


@on("sqlite", "filesystem", *SERVERS)
def test_whatever_a_broker_holds_ends_handled_or_parked(rig):
    packets, handled = [], []

    @seeded(150)
    @given(BODIES, HEADERS, st.sampled_from(["as it is", "valid", "failing"]))
    def collect(body, headers, kind):
        if kind != "as it is":
            body = b'{"number": %d}' % (kind == "failing")
            headers = headers | {"type": "test.ping"}
        packets.append(Packet(body, headers, queue=rig.name("work")))

    def handle(message: Ping, envelope: Envelope):
        assert not message.number
        handled.append(message)

    collect()
    odd = {"a": [math.inf], "b": math.nan}, {"BCC": 1, "x-death": "text"}
    packets += [Packet(b"{}", headers, 50, rig.name("work")) for headers in odd]
    work = rig.queue("work") | {"retry_strategy": {"delay": 1, "max_retries": 1}}
    with local(handle, transports={"work": work}, tracing=True) as messenger:
        messenger.transport("work").send(packets)
        messenger.consume(until_empty=True)
        parked = [it.as_dict({}) for it in failures(messenger)]
        outcomes = list(messenger.failures.retry(messenger.failures.select()))

    assert handled
    assert len(handled) + len(parked) == len(packets)
    assert len(outcomes) == len(parked)


@seeded(300)
@given(st.text(min_size=1), st.text(), st.integers(1, 65535))
def test_encoded_credentials_are_decoded_once(user, password, port):
    dsn = Dsn.parse(f"amqp://{quote(user, safe='')}:{quote(password, safe='')}@host:{port}/%2f")

    assert (dsn.user, dsn.password, dsn.hosts) == (user, password, (("host", port),))
    assert repr(dsn) == f"amqp://host:{port}/%2f"


@seeded(1500)
@given(
    st.sampled_from(["amqp", "redis", "postgresql", "mysql", "mongodb", "beanstalkd", "doctrine"]),
    glued(
        *"@:/?&=[],%#+ ", "host", "1", "queues", "exchange", "lease", "ssl", "port", "%2f", "::1"
    ),
    glued(*"@:/?&=[],%#+"),
)
def test_any_dsn_is_a_transport_or_an_error_and_never_shows_the_password(scheme, rest, odd):
    text = f"{scheme}://user:s3c{quote(odd, safe='')}ret@{rest}"
    try:
        shown = create_transport(text, {}, TransportContext("work", Path())).address
    except ConfigError as error:
        shown = str(error)

    assert "s3c" not in shown


@seeded(1500)
@given(
    glued("%", "%%", "%env(", ")%", "a", "b", "A", "://", "@", "%a%", "%b%", "%env(A)%", "%C3"),
    st.lists(st.sampled_from(["int", "json", "url", "csv", "base64", "resolve", "key:0", "bool"])),
    glued("%a%", "[", "]", "1", ",", '"', "://", "\n", "%env(resolve:A)%", ":"),
)
def test_any_placeholder_is_a_value_or_a_configuration_error(text, processors, variable):
    placeholders = Placeholders({"a": text, "b": 1}, {"A": variable}, Path())

    for value in (text, f"%env({':'.join([*processors, 'A'])})%"):
        with suppress(ConfigError):
            placeholders.resolve(value)
    assert placeholders.resolve(text.replace("%", "%%")) == text
    assert placeholders.resolve("<%env(A)%>") == f"<{variable}>"


WORDS = st.lists(st.sampled_from(["a", "b", "ab", "*", "#"]), max_size=6)


@seeded(1500)
@given(st.lists(WORDS, max_size=4), WORDS)
def test_topics_match_as_a_regular_expression_would(patterns, key):
    meanings = {"*": r"[^.]+\.", "#": r"(?:[^.]+\.)*"}
    expected = {
        str(queue)
        for queue, words in enumerate(patterns)
        if re.fullmatch(
            "".join(meanings.get(word, rf"{word}\.") for word in words),
            "".join(f"{word}." for word in key),
        )
    }
    pairs = frozenset((str(queue), ".".join(words)) for queue, words in enumerate(patterns))

    assert Bindings("topic", pairs).queues_for(".".join(key)) == expected
