import os
import sys
from textwrap import dedent
from typing import Protocol

import pytest
from dependency_injector import containers, providers

from bridge import ConfigError, MessageBus, Messenger, Subscriber
from bridge.config.environment import read_environment
from bridge.config.placeholders import Placeholders
from bridge.headers import ROUTING_KEY
from bridge.transports.dsn import Dsn
from tests.support.apps import Ping, local, stored


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("APP_ENV", raising=False)
    (tmp_path / "config").mkdir()

    def load(text, **options):
        path = tmp_path / "config/messenger.yaml"
        path.write_bytes(text if isinstance(text, bytes) else dedent(text).lstrip("\n").encode())
        return Messenger.from_yaml(path, **options)

    return load


def transport(*lines):
    return "messenger:\n  transports:\n    a:\n" + "".join(f"      {line}\n" for line in lines)


MEMORY = "dsn: in-memory://"
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 8)}]\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "line", "fix"),
    [
        ("messenger:\n  transprots: {}\n", 2, "Did you mean 'transports'?"),
        ("framwork:\n  messenger: ~\n", 1, "Did you mean 'framework'?"),
        ("messenger:\ntransports: {}\n", 2, "Indent it under 'messenger:'"),
        ("messenger:\n  buses: {}\n  buses: {}\n", 3, "Duplicate key 'buses', which line 2"),
        ("messenger:\n\tbuses: {}\n", 2, "spaces, not tabs"),
        ("messenger:\n  default_bus:\xa0a\n  buses: {}\n", 3, "non-breaking"),
        ("messenger:\n  buses: {}\n routing: {}\n", 3, "Line it up"),
        ("messenger:\n  buses: {a: ~, b: ~}\n", 1, "set default_bus to one of: a, b"),
        ("messenger:\n  buses:\n    a:\n      middleware: [loging]\n", 4, "'logging'?"),
        ("messenger:\n  subscribers:\n    - json\n    - nowhere.x\n", 4, "no module 'nowhere'"),
        ("messenger:\n  routing:\n    test.ping: a\n", 3, "There is no transport 'a'"),
        ("messenger:\n  routing:\n    tests.support.apps.Pingg: []\n", 3, "Did you mean 'Ping'?"),
        ("messenger:\n  routing:\n    *: a\n", 3, "quotes around a value that starts with *"),
        ("messenger:\n  failure_transport: nope\n", 2, "There is no transport 'nope'"),
        ("services:\n  a:\n    class: json.Nope\n", 3, "json has no 'Nope'"),
        ("services:\n  a:\n    class: dict\n", 3, "no module 'dict'"),
        ("services:\n  a:\n    class: queue.Queue\n    arguments: ['@b']\n", 4, "no service 'b'"),
        ("services:\n  a:\n    class: queue.Queue\n    arguments: [1, 2]\n", 4, "takes: maxsize"),
        ("services:\n  a: '@b'\n  b: '@a'\n", 3, "circle: a -> b -> a"),
        ("services:\n  a:\n    class: X\\RoutingKeyMiddleware\n", 3, "bridge.middleware.Routing"),
        ("imports:\n  - {resource: gone.yaml}\n", 2, "No such file"),
        ("imports: [messenger.yaml]\n", 1, "imports itself"),
        ("parameters:\n  a: '%a%'\nmessenger:\n  routing_key_prefix: '%a%'\n", 2, "circle"),
        ("a: !!python/object/apply:os.getcwd []\n", 1, "not supported"),
        (BOMB, 1, "expands past"),
        (transport("dsn: %env(X)%"), 4, "quotes around a value that starts with %"),
        (transport("dsn: '%env(UNSET_DSN)%'"), 4, "UNSET_DSN is not set"),
        (transport("dsn: amqpp://u:hunter2@host"), 4, "Did you mean 'amqp'?"),
        (transport("dsn: amqp://u:hunter2?x@host"), 4, "Percent-encode"),
        (transport("dsn: amqp://u:12?hunter2@host"), 4, "Percent-encode"),
        (transport("dsn: 'amqp://u:%hunter2%@host'"), 4, "parameter that does not exist"),
        (transport('dsn: "amqp://u:hunter2@host'), 4, "Close the quote"),
        (transport("dsn: [amqp://u:hunter2@host]"), 4, "'dsn' is wrong"),
        (transport("dsn: sqlite://"), 4, "names a file"),
        (transport("dsn: doctrine://default"), 4, "no connection 'default'"),
        (transport(MEMORY, "options: {password:hunter2}"), 5, "space after"),
        (transport("options: {}"), 3, "'dsn' is missing"),
        (transport(MEMORY, "bus: nope"), 5, "There is no bus 'nope'"),
        (transport(MEMORY, "exchange: {}"), 5, "indent it under 'options:'"),
        (transport(MEMORY, "retry_strategy: {max_retries: x}"), 5, "cannot be 'x'"),
        (transport(MEMORY, "serializer: messenger.transport.native_php_serializer"), 5, "Use "),
        (transport(MEMORY, "options:", "  queues:", "    q: {bindng_keys: []}"), 7, "binding_keys"),
        (transport(MEMORY, "options:", "  queues:", "    q:", "      binding_keys:", "      - #"),
         9, "Quote a value that starts with '#'"),
        (transport(MEMORY, "options:", "  exchange:", "  name: events", "  type: topic"),
         7, "Unknown key 'name' at this level. Indent it under 'exchange:'"),
    ],
)  # fmt: skip
def test_a_mistake_gives_the_line_and_the_fix(load, text, line, fix):
    with pytest.raises(ConfigError) as raised:
        load(text)

    assert f"messenger.yaml:{line}: " in str(raised.value)
    assert fix in str(raised.value)
    assert "hunter2" not in str(raised.value)


def test_an_empty_file_is_a_mistake(load):
    with pytest.raises(ConfigError, match="is empty"):
        load("# nothing\n")


def test_a_failure_transport_cannot_be_the_queue_that_it_serves(load):
    with pytest.raises(ConfigError, match="shares a queue"):
        load("""
            messenger:
              failure_transport: failed
              transports: {work: 'sqlite:///a.db', failed: 'sqlite:///a.db'}
        """)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_may_be_saved_as_windows_saves_it(load, encoding):
    text = "messenger:\r\n  routing_key_prefix: no\r\n  default_bus: ż\r\n  buses: {ż: ~}\r\n"

    messenger = load(text.encode(encoding))

    assert (messenger.bus().name, messenger.settings.messenger.routing_key_prefix) == ("ż", "no")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("%env(int:N)%", 12),
        ("n=%env(N)%, %word%, 100%%", "n=12, pl, 100%"),
        ("%list%", ["pl"]),
        ("%env(bool:FLAG)%", True),
        ("%env(not:N)%", False),
        ("%env(float:N)%", 12.0),
        ("%env(csv:CSV)%", ["a", "b,c"]),
        ("%env(key:k:json:base64:B64)%", 1),
        ("%env(key:pass:url:URL)%", "p@ss"),
        ("%env(key:a:query_string:URL)%", "1"),
        ("%env(default:word:EMPTY)%", "pl"),
        ("%env(default::UNSET)%", None),
        ("%env(defined:UNSET)%", False),
        ("%env(trim:file:FILE)%", "secret"),
        ("%env(urlencode:CSV)%", "a%2C%22b%2Cc%22"),
        ("%env(TEMPLATE)%", "%word%"),
        ("%env(resolve:TEMPLATE)%", "pl"),
        ("%env(FALLBACK)%", "pl"),
        ("amqp://u:p%40s%C3%BC%2Bx@%word%/%2f/%word%", "amqp://u:p%40s%C3%BC%2Bx@pl/%2f/pl"),
    ],
)
def test_placeholders(tmp_path, text, expected):
    (tmp_path / "key").write_text("secret\n")
    environment = {
        "N": "12",
        "FLAG": "on",
        "CSV": 'a,"b,c"',
        "B64": "eyJrIjogMX0",
        "URL": "x://u:p%40ss@h/p?a=1",
        "EMPTY": "",
        "FILE": "key",
        "TEMPLATE": "%word%",
    }
    parameters = {"word": "pl", "list": ["%word%"], "env(FALLBACK)": "%word%"}

    assert Placeholders(parameters, environment, tmp_path).resolve(text) == expected


def test_a_password_is_decoded_once_and_never_shown():
    dsn = Dsn.parse("amqp://us%40er:a+b%2540/c@one:1,[::1]/%2f/x?queues[q][binding_keys][]=a%2Eb")

    assert (dsn.user, dsn.password, dsn.segments) == ("us@er", "a+b%40/c", ["/", "x"])
    assert dsn.query == {"queues": {"q": {"binding_keys": ["a.b"]}}}
    assert repr(dsn) == "amqp://one:1,[::1]/%2f/x"


def test_imports_env_files_and_when_blocks_merge_in_order(load, tmp_path, monkeypatch):
    (tmp_path / "config/base.yaml").write_text(
        "messenger:\n  subscribers: [tests.test_bus.double]\n"
        "  transports: {a: {dsn: '%env(DSN)%', options: {queue_name: base}}}\n"
    )
    (tmp_path / ".env").write_text("DSN=sqlite:///var/from-file.db\n")
    text = """
        imports: [{resource: base.yaml}]
        framework:
          messenger:
            subscribers: [tests.support.apps]
        when@test:
          framework:
            messenger:
              transports: {a: 'in-memory://'}
    """
    monkeypatch.chdir("/")

    assert load(text).transport("a").address == f"sqlite:///{tmp_path}/var/from-file.db"
    assert load(text).query(Ping(2)) == 4
    assert "DSN" not in os.environ
    monkeypatch.setenv("DSN", "sqlite:////real.db")
    assert load(text).transport("a").address == "sqlite:////real.db"
    monkeypatch.setenv("APP_ENV", "test")
    assert (load(text).transport("a").address, load(text).source("a").queues) == (
        "in-memory://",
        ["base"],
    )


class Greeter(Protocol):
    def greet(self) -> str: ...


class English:
    def __init__(self, word: str = "hello"):
        self.word = word

    def greet(self):
        return self.word


def make_english(word) -> English:
    return English(word.upper())


class Greeting(Subscriber):
    def __init__(self, greeter: Greeter, bus: MessageBus):
        self.greeter, self.bus = greeter, bus

    def __call__(self, message: Ping):
        return self.greeter.greet()


def greets(message: Ping, greeter: English):
    return greeter.greet()


@pytest.mark.parametrize(
    ("service", "expected"),
    [
        ({"class": f"{__name__}.English"}, "hello"),
        ({"class": f"{__name__}.English", "arguments": {"$word": "%env(WORD)%"}}, "@hi"),
        ({"factory": f"{__name__}.make_english", "arguments": ["@@hi"]}, "@HI"),
        (English("given"), "given"),
    ],
)
@pytest.mark.parametrize("subscriber", [Greeting, greets])
def test_the_one_service_that_fits_is_injected(monkeypatch, subscriber, service, expected):
    monkeypatch.setenv("WORD", "@hi")

    assert local(subscriber, services={"greeter": service}).query(Ping()) == expected


def test_autowiring_does_not_guess():
    two = {"a": English, "b": {"class": English, "arguments": ["b"]}}

    with pytest.raises(ConfigError, match="fits several services: a, b"):
        local(Greeting, services=two)
    with pytest.raises(ConfigError, match=f"Add `{__name__}.Greeter: ~`"):
        local(Greeting)
    assert local(Greeting, services=two | {f"{__name__}.Greeter": "@b"}).query(Ping()) == "b"


def test_a_users_container_provides_services(load):
    class Container(containers.DeclarativeContainer):
        english = providers.Singleton(English, "from the container")

    by_name = f"services:\n  {__name__}.Greeting: {{arguments: ['@english']}}"
    by_type = f"messenger:\n  subscribers: [{__name__}.Greeting]"

    for text in (by_name, by_type):
        assert load(text, container=Container()).query(Ping()) == "from the container"


def test_the_long_form_of_the_php_bundle_works(load):
    messenger = load("""
        parameters:
          locale: pl
          messenger.bridge.subscriber_events_mapping:
            app.smth.changed: tests.support.apps.Ping
        services:
          resolver: {class: bridge.routing.AppIdRoutingKeyResolver, arguments: ['%locale%']}
          messenger.bridge.middleware.routing_key:
            class: bridge.middleware.RoutingKeyMiddleware
            arguments: ['@resolver']
            tags: [{name: messenger.middleware}]
          stamping:
            class: bridge.serializer.BusStampEnvelopeSerializer
            arguments: ['@messenger.bridge.serializer', shared.message.bus]
        framework:
          messenger:
            default_bus: command.bus
            buses:
              command.bus: ~
              shared.message.bus:
                middleware: [messenger.bridge.middleware.routing_key]
            transports:
              incoming:
                dsn: in-memory://
                serializer: stamping
                options:
                  exchange: {name: events, type: topic}
                  queues: {incoming_events: {binding_keys: ['%locale%.#']}}
            routing: {tests.support.apps.Ping: incoming}
    """)

    messenger.dispatch(Ping())
    serializer = messenger.source("incoming").sender.serializer
    envelope = serializer.decode(b'{"type":"app.smth.changed","payload":"[]"}', {})

    assert stored(messenger, "incoming")[0].headers[ROUTING_KEY] == "pl.test.ping"
    assert (envelope.message, envelope.stamps[-1].bus_name) == (Ping(), "shared.message.bus")


def test_env_files_expand_earlier_values_but_not_between_single_quotes(tmp_path):
    (tmp_path / ".env").write_text("BASE=/srv\nSECRET='a${BASE}c'\n")
    (tmp_path / ".env.local").write_text("FOLDER=${BASE}/app\n")

    environment = read_environment(tmp_path, {})

    assert (environment["SECRET"], environment["FOLDER"]) == ("a${BASE}c", "/srv/app")


def test_a_decimal_is_a_number_and_keeps_its_spelling_as_text(load):
    messenger = load("""
        services: {price: {class: queue.Queue, arguments: [19.90]}}
        messenger: {routing_key_prefix: 1.10}
    """)

    assert messenger.services.get("price").maxsize == 19.9
    assert messenger.settings.messenger.routing_key_prefix == "1.10"


class PartlyReadable:
    def __init__(self, english: "English | None" = None, other: "NotImported" = None):  # noqa: F821
        self.english = english


def test_one_unreadable_annotation_spoils_no_other():
    services = local(services={"english": English, "user": PartlyReadable}).services

    assert services.get("user").english is services.get("english")
