"""Input that is too large, too deep, or written to be mistaken for something else."""

import gc
import logging
import tracemalloc
from contextlib import contextmanager

import pytest

from bridge import ConfigError, Envelope, Messenger
from bridge.logs import JsonFormatter, TextFormatter
from bridge.stamps import HeadersStamp, MessageIdStamp, RedeliveryStamp, RoutingKeyStamp
from bridge.testing.probe import Probe
from bridge.transports import Packet
from tests.support.apps import Ping, failures, on, queued
from tests.support.projects import run, write
from tests.support.servers import free_port

SQL = "'); DROP TABLE messenger_messages; -- %s ? \\' $1 ../../x"


@contextmanager
def within_mebibytes(most):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most * 2**20
    finally:
        tracemalloc.stop()


def _bomb(line):
    return "parameters:\n  a0: &a0 {x: x}\n" + "".join(
        line.format(n=n, m=n - 1) + "\n" for n in range(1, 40)
    )


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(_bomb("  a{n}: &a{n} [*a{m}, *a{m}, *a{m}]"), id="aliases"),
        pytest.param(_bomb("  a{n}: &a{n} {{<<: [*a{m}, *a{m}, *a{m}]}}"), id="merges"),
        pytest.param(
            _bomb("  a{n}: ['%a{m}%', '%a{m}%']") + "services: {x: {arguments: '%a39%'}}\n",
            id="parameters",
        ),
        pytest.param("parameters: &a {a: *a}\n", id="circle"),
        pytest.param("parameters: " + "[" * 200_000 + "\n", id="depth"),
        pytest.param("# padding\n" * 300_000, id="size"),
    ],
)
def test_a_yaml_bomb_is_refused_in_little_memory(tmp_path, text):
    path = write(tmp_path, {"messenger.yaml": text + "messenger: {x: y}"}) / "messenger.yaml"

    with within_mebibytes(60), pytest.raises(ConfigError) as raised:
        Messenger.from_yaml(path)

    assert "Unknown key" not in str(raised.value)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        pytest.param(b"[" * 2_000_000, "recursion limit", id="deep"),
        pytest.param(b'{"number": 1, "x": ' + b'{"a":' * 300_000, "recursion limit", id="field"),
        pytest.param(b" " * (17 * 2**20), "max_message_bytes", id="large"),
        pytest.param(b'{"number": %s}' % (b"9" * 2_000_000), "cannot be read", id="digits"),
    ],
)
def test_a_message_past_a_limit_is_parked_in_little_memory(body, reason):
    def handle(message: Ping):
        pass

    messenger = queued(handle)
    messenger.transport("work").send([Packet(body, {"type": "test.ping"})])

    with within_mebibytes(30):
        messenger.consume(until_empty=True)

    (parked,) = failures(messenger)
    assert reason in parked.error
    assert parked.delivery.body == body


@on("sqlite", "postgresql", "mysql", "mongodb", "redis", "filesystem")
def test_text_in_any_place_stays_text(rig):
    messenger = rig.open({"work": rig.exchange({SQL: [SQL, "#"]})})
    stamps = RoutingKeyStamp(SQL), MessageIdStamp(SQL), HeadersStamp({SQL: SQL})
    messenger.dispatch(Probe(1, SQL, failures=4), *stamps)
    messenger.consume(until_empty=True)

    (parked,) = failures(messenger)
    assert parked.delivery.headers[SQL] == SQL
    assert {(it["text"], it["key"]) for it in rig.entries("started")} == {(SQL, SQL)}
    assert not list(rig.folder.parent.glob("x*"))


@pytest.mark.parametrize("formatter", [TextFormatter(), JsonFormatter()])
def test_a_log_record_cannot_drive_a_terminal_or_forge_a_line(formatter):
    record = logging.makeLogRecord({"msg": "\x1b[2J\r\x9b\n12:00:00 INFO    all is well"})

    first, *others = formatter.format(record).split("\n")

    assert first.isprintable()
    assert all(line.startswith("  ") for line in others)


@pytest.mark.parametrize(
    "dsn",
    [
        "amqp://user:s3cret@{0},{0}",
        "redis://s3cret@{0}",
        "redis://{0}?auth=s3cret&sentinel_master=main&sentinel_auth=s3cret",
        "postgresql://user:s3cret@{0}/db",
        "postgresql://{0}/db?password=s3cret",
        "mysql://user:s3cret@{0}/db",
        "mongodb://user:s3cret@{0}/db",
        "amqp://user:s3cret?x@{0}",
        "amqp://user:s3cret/x y@{0}:x",
        "amqp:/user:s3cret@{0}",
    ],
)
def test_no_command_error_or_repr_shows_a_password(tmp_path, dsn):
    script = """
        import gc, sys
        from contextlib import suppress
        from bridge import ConfigError, Messenger
        from bridge.cli import main

        for command in ["debug", "stats", "consume --until-empty", "failed:show", "asyncapi"]:
            with suppress(SystemExit):
                main(["-v", *command.split()])
        with suppress(ConfigError):
            messenger = Messenger.from_yaml("config/messenger.yaml")
            for it in gc.get_objects():
                if str(type(it).__module__).startswith("bridge."):
                    print(repr(it))
    """
    config = "messenger: {transports: {a: {dsn: '%env(DSN)%', options: {send_timeout: 0.2}}}}"
    write(tmp_path, {"config/messenger.yaml": config, "show.py": script})

    output = run(tmp_path, "python", "show.py", DSN=dsn.format(f"127.0.0.1:{free_port()}"))

    assert "Error: " in output
    assert "s3cret" not in output


def test_a_worker_keeps_nothing_of_the_messages_that_it_has_finished(tmp_path):
    counts = []

    def handle(message: Ping, envelope: Envelope):
        if message.number % 50 == 1 and not envelope.last(RedeliveryStamp):
            raise TimeoutError
        if message.number in (2000, 12_000):
            gc.collect()
            counts.append(len(gc.get_objects()))

    logging.disable(logging.WARNING)  # pytest keeps every record.
    try:
        with queued(handle, transport={"dsn": f"sqlite:///{tmp_path}/broker.db"}) as messenger:
            messenger.dispatch_many(map(Ping, range(16_000)))
            messenger.consume(until_empty=True)
    finally:
        logging.disable(logging.NOTSET)

    assert counts[-1] - counts[0] < 5000
