"""A setting that loads takes effect, and `lint` points at those that are likely mistakes."""

import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
from sqlalchemy.orm import Session

from bridge import ConfigError, Envelope, Messenger, RecoverableError, handler
from bridge.config.tree import ConfigTree
from bridge.inspection.contract import Contract
from bridge.inspection.lint import findings_for
from bridge.stamps import DelayStamp
from bridge.worker.retry import MultiplierRetryStrategy, next_delay
from tests.support.apps import Ping, local, queued
from tests.support.projects import run, write

#: Nothing here connects to them.
RABBITMQ = "amqp://127.0.0.1:1"
REDIS = "redis://127.0.0.1:1"
SQLITE = "sqlite:///never.db"
UNSET = "%env(NO_SUCH_DSN)%"

TOPIC = {"name": "events", "type": "topic"}
ONLY_SENDS = {"dsn": "in-memory://", "options": {"exchange": TOPIC}}
BOUND = {"queues": {"billing": {"binding_keys": ["shop.*"]}}}


def tree_of(**settings):
    return ConfigTree.from_dict({"messenger": settings}, Path())


def lint(**settings):
    """The findings, as the command prints them."""
    tree = tree_of(**settings)
    tree.do_without_brokers()
    with Messenger(tree) as messenger:
        # Subscriber classes of other tests are found too, since they share this process.
        findings = [f"{level}: {text}" for level, text in findings_for(messenger)]
    return "\n".join(line for line in findings if "handles nothing" not in line)


def ignore(message: Ping):
    pass


def book(message: Ping, session: Session):
    pass


def test_the_unknown_scheme_is_refused():
    with pytest.raises(ConfigError, match="No transport has the scheme 'unknown://'"):
        queued(transport={"dsn": "unknown://127.0.0.1:1/x"})


def test_the_testbed_refuses_the_unknown_scheme_too(testbed):
    with pytest.raises(ConfigError, match="No transport has the scheme 'unknown://'"):
        testbed.add(tree_of(transports={"unset": UNSET, "work": "unknown://x"}))


@pytest.mark.parametrize("dsn", [SQLITE, RABBITMQ])
@pytest.mark.parametrize("exchange", [None, {"name": "events"}])
def test_binding_keys_without_an_exchange_that_reads_them_are_refused(dsn, exchange):
    with pytest.raises(ConfigError, match="'billing' would get every message"):
        queued(transport={"dsn": dsn, "options": BOUND | {"exchange": exchange}})


def test_a_rate_limiter_on_a_transport_that_only_sends_is_refused():
    with pytest.raises(ConfigError, match="'work' only sends"):
        queued(transport=ONLY_SENDS | {"rate_limiter": {"limit": 1}})


def test_two_routes_for_one_class_are_refused():
    transports = {"a": "in-memory://", "b": "in-memory://"}

    with pytest.raises(ConfigError, match="same class as an earlier route"):
        local(transports=transports, routing={Ping: "a", "tests.support.apps.Ping": "b"})


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"batch_timeout": 5}, "needs a batch_size"),
        ({"method": "other"}, "remove method='other'"),
        ({"timeout": "soon"}, "a duration such as '90s'"),
    ],
)
def test_a_handler_option_that_would_do_nothing_is_refused(options, fix):
    with pytest.raises(ConfigError, match=fix):
        handler(**options)(lambda message: None)


def test_a_routed_handler_that_could_never_get_its_session_is_refused():
    with pytest.raises(ConfigError, match=r"book takes a session.*middleware: \[transaction\]"):
        queued(book)


def test_middleware_of_the_users_own_may_supply_the_session():
    def own(envelope, call_next):
        return call_next(envelope)

    settings = {"transports": {"work": "in-memory://"}, "routing": {Ping: "work"}}

    assert lint(subscribers=[book], buses={"main": {"middleware": [own]}}, **settings) == ""


def test_lint_finds_a_session_parameter_without_the_middleware():
    assert lint(subscribers=[book]).startswith("error: The handler tests.test_settings.book")


@pytest.mark.parametrize(("bus", "is_reported"), [(None, True), ("writes", False)])
def test_lint_checks_for_a_session_on_the_bus_that_receives(bus, is_reported):
    findings = lint(
        subscribers=[book],
        connections={"default": SQLITE},
        buses={"reads": None, "writes": {"middleware": ["transaction"]}},
        default_bus="reads",
        transports={"work": {"dsn": "in-memory://", "bus": bus}},
    )

    assert ("nothing on the bus 'reads'" in findings) is is_reported


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("tests.suport.apps.*", "Did you mean 'tests.support.apps.*'?"),
        ("tesst.*", "Did you mean 'test"),
        ("zzzzzz.*", "list the module of its messages"),
        (Session, "Route a message class"),
    ],
)
def test_lint_finds_a_route_that_matches_nothing(key, expected):
    findings = lint(subscribers=[ignore], transports={"q": SQLITE}, routing={key: "q"})

    assert findings.startswith("warning: The route")
    assert expected in findings


@pytest.mark.parametrize("key", ["test.ping", "tests.support.apps.*", Ping])
def test_lint_accepts_a_route_that_matches(key):
    assert lint(subscribers=[ignore], transports={"q": SQLITE}, routing={key: "q"}) == ""


@pytest.mark.parametrize("dsn", [SQLITE, RABBITMQ, REDIS, UNSET, f"{SQLITE}?queue_name=jobs"])
def test_lint_finds_two_transports_that_are_one_queue(dsn):
    findings = lint(transports={"urgent": dsn, "bulk": dsn})

    assert findings.startswith("warning: The transports 'urgent' and 'bulk' are one queue")


def test_a_queue_that_two_transports_both_name_is_only_noted():
    jobs = {"dsn": SQLITE, "options": {"queue_name": "jobs"}}

    assert lint(transports={"urgent": jobs, "bulk": jobs}).startswith("note:")


@pytest.mark.parametrize(
    ("urgent", "bulk"),
    [
        ("in-memory://", "in-memory://"),
        (UNSET, "%env(NO_OTHER_DSN)%"),
        (UNSET, {"dsn": UNSET, "options": {"stream": "bulk"}}),
        (SQLITE, {"dsn": SQLITE, "options": {"table_name": "bulk"}}),
        (f"{REDIS}/events/billing", f"{REDIS}/events/audit"),
    ],
)
def test_lint_accepts_transports_that_keep_apart(urgent, bulk):
    assert lint(transports={"urgent": urgent, "bulk": bulk}) == ""


def two_queues(dsn, **settings):
    return {
        name: {"dsn": dsn, "options": {"queues": [name]}, **settings} for name in ("urgent", "bulk")
    }


@pytest.mark.parametrize(
    "transports",
    [
        two_queues(f"{RABBITMQ}/%2f/messages".replace("%", "%%")),
        two_queues(RABBITMQ, peer="symfony"),
        two_queues(UNSET, peer="symfony"),
    ],
)
def test_lint_finds_two_queues_on_an_exchange_that_the_file_does_not_show(transports):
    assert "share the fanout exchange 'messages'" in lint(transports=transports)


@pytest.mark.parametrize("dsn", [SQLITE, UNSET, REDIS, RABBITMQ])
def test_in_the_testbed_a_transport_without_an_exchange_reaches_only_its_queues(testbed, dsn):
    tree = tree_of(subscribers=[ignore], transports=two_queues(dsn), routing={Ping: "bulk"})
    messenger = testbed.add(tree)

    messenger.dispatch(Ping())

    assert messenger.drain() == 1


def test_a_plain_sender_meets_a_consumer_that_binds_the_same_queue_for_symfony():
    jobs = {"queue_name": "jobs"}
    plain = {"dsn": RABBITMQ, "options": jobs | {"exchange": {"name": ""}}}
    producer = local(transports={"jobs": plain}, routing={Ping: "jobs"})
    consumer = queued(ignore, transport={"dsn": RABBITMQ, "options": jobs, "peer": "symfony"})
    [outlet], [inlet] = Contract(producer).outlets(), Contract(consumer).inlets()

    assert inlet.takes(outlet)


@pytest.mark.parametrize(
    ("consumer", "is_reported"),
    [
        ({"transports": ["work"]}, True),
        ({"transports": ["work", "outbox"], "queues": ["work"]}, True),
        ({"transports": ["work", "outbox"]}, False),
    ],
)
def test_lint_finds_an_outbox_that_no_consumer_relays(consumer, is_reported):
    transports = {"work": {"dsn": "in-memory://", "outbox": "outbox"}, "outbox": SQLITE}

    findings = lint(transports=transports, consumers={"app": consumer})

    assert ("warning: No consumer relays the outbox 'outbox'" in findings) is is_reported


@pytest.mark.parametrize(
    ("transport", "expected"),
    [
        ({"options": BOUND | {"exchange": TOPIC | {"type": "direct"}}}, "takes literally"),
        ({"options": BOUND | {"exchange": TOPIC | {"type": "fanout"}}}, "only topic and direct"),
        ({"options": BOUND, "peer": "symfony"}, "only topic and direct"),
        (ONLY_SENDS | {"inbox": True}, "nothing uses its inbox"),
        (ONLY_SENDS | {"retry_strategy": {"max_retries": 9}}, "nothing uses its retry_strategy"),
    ],
)
def test_lint_finds_settings_that_have_nothing_to_act_on(transport, expected):
    assert expected in lint(transports={"work": {"dsn": SQLITE} | transport})


def test_lint_finds_a_handler_that_listens_to_a_transport_that_only_sends():
    @handler(from_transport="out")
    def listen(message: Ping):
        pass

    assert "listens to 'out'" in lint(subscribers=[listen], transports={"out": ONLY_SENDS})


def test_lint_warns_of_a_class_that_may_not_arrive_as_it_was_sent(tmp_path):
    app = """
        from dataclasses import dataclass
        from bridge import NamedMessage

        @dataclass
        class Card:
            code: str

        @dataclass
        class Voucher:
            code: str

        @dataclass
        class Paid(NamedMessage):
            message_name = "paid"
            means: Card | Voucher
    """
    write(tmp_path, {"app.py": app, "config/messenger.yaml": "messenger: {subscribers: [app]}"})

    assert "Literal" in run(tmp_path, "messenger", "lint", "--strict", status=2)


def test_an_error_in_a_django_project_points_to_manage_py(tmp_path):
    files = {
        "manage.py": "",
        "app.py": "from django.contrib.auth.models import User",
        "config/messenger.yaml": "messenger: {subscribers: [app]}",
    }

    assert "manage.py messenger" in run(write(tmp_path, files), "messenger", "lint", status=2)


@pytest.mark.parametrize("given", ["1.5m", "90s", "90000", 90_000, timedelta(seconds=90)])
def test_settings_in_milliseconds_take_any_duration(given):
    messenger = queued(transport={"retry_strategy": {"delay": given, "max_delay": given}})
    strategy = messenger.source("work").retry_strategy

    assert strategy.delay == 90_000
    assert strategy.max_delay == 90_000
    assert DelayStamp(given).delay == 90_000


@pytest.mark.parametrize("given", ["1.5m", "90000ms", "90", 90, timedelta(seconds=90)])
def test_settings_in_seconds_take_any_duration(given):
    @handler(timeout=given, batch_size=2, batch_timeout=given)
    def index(messages: list[Ping]):
        pass

    messenger = queued(index, transport={"options": {"lease": given}})
    [found] = messenger.handlers[messenger.bus().name].all

    assert found.options.timeout == 90
    assert found.options.batch_timeout == 90
    assert messenger.transport("work").topology.options.lease == 90
    assert RecoverableError(retry_after=given).retry_after == 90


def test_commands_take_durations_as_text(rig):
    messenger = rig.open({"work": rig.queue("work")})

    rig.run("dispatch", "probe.sent", '{"number": 1}', "--delay", "1h")
    worker = rig.run("consume", "--time-limit", "50ms", "--handler-timeout", "1m")

    assert worker.returncode == 0
    assert messenger.transport("work").count(rig.name("work")).delayed == 1


def test_a_retry_strategy_may_give_its_waiting_time_as_text():
    class Patient(MultiplierRetryStrategy):
        def get_waiting_time(self, envelope, error):
            return "1.5s"

    assert next_delay(Patient(), Envelope(Ping()), [ValueError()]) == 1500


def test_lint_finds_nothing_in_the_shipped_configuration(tmp_path):
    shipped = Path(__file__).parents[1] / "config/messenger.yaml"
    path = shutil.copy(shipped, tmp_path)
    command = [sys.executable, "-m", "bridge", "--config", path, "lint", "--strict"]

    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    assert result.returncode == 0, result.stdout + result.stderr
