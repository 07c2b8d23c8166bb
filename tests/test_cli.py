import json
import signal
import subprocess
import sys

import pytest

from bridge.testing.probe import Probe
from bridge.testing.rig import wait_until
from bridge.transports import Packet
from tests.support.apps import on
from tests.support.servers import SERVERS, free_port


def as_json(rig, *arguments):
    finished = rig.run(*arguments, "--format", "json")
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def counts(rig):
    row = as_json(rig, "stats")["transports"]["work"]
    return row["count"], row["failed"]


@pytest.fixture
def parked(rig):
    """Probes 0 to 2, and one unknown message, all parked."""
    messenger = rig.open({"work": rig.queue("work") | {"retry_strategy": {"max_retries": 0}}})
    messenger.dispatch_many(Probe(number, failures=9) for number in range(3))
    messenger.transport("work").send([Packet(b"\x1b[2J[red]", {"type": "evil\x1b[0m\n"})])
    messenger.consume(until_empty=True)
    return {message["error"]: message["id"] for message in as_json(rig, "failed:show")}


def test_dispatch_and_consume(rig):
    rig.open({"work": rig.queue("work")})

    assert "sent to work" in rig.run("dispatch", "probe.sent", '{"number": 1}').stdout
    rig.run("dispatch", "probe.sent", "-", answers='{"number": 2}')
    assert counts(rig) == (2, 0)
    assert rig.run("consume", "work", "--limit", 1).returncode == 0
    assert (rig.numbers(), counts(rig)) == ([1], (1, 0))
    assert rig.run("consume", "--all", "--until-empty").returncode == 0
    assert rig.numbers() == [1, 2]


@pytest.mark.parametrize(
    ("arguments", "status", "fix"),
    [
        (["consume", "wrok"], 2, "Did you mean 'work'?"),
        (["consume", "out"], 2, "only sends"),
        (["consume", "work", "--limit", "0"], 2, "greater than 0"),
        (["consume", "work", "-m", "lots"], 2, "128M"),
        (["consume", "work", "--queues", "nope"], 2, "no queue 'nope'"),
        (["dispatch", "probe.snet"], 2, "Did you mean 'probe.sent'?"),
        (["dispatch", "probe.sent", "{"], 2, "Invalid JSON"),
        (["dispatch", "probe.sent", '{"number": "x"}'], 2, "number: Input should be"),
        (["failed:remove"], 2, "--all"),
        (["failed:retry", "abc"], 1, "No failed message has the id abc"),
        (["failed:show", "abc"], 1, "No failed message has the id abc"),
        (["run"], 2, "no consumers"),
    ],
)
def test_a_wrong_command_says_what_to_do(rig, arguments, status, fix):
    rig.open({"work": rig.queue("work"), "out": rig.exchange({})})

    finished = rig.run(*arguments)

    assert (finished.returncode, fix in finished.stderr) == (status, True), finished.stderr
    assert "Traceback" not in finished.stderr


def test_a_wrong_file_gives_its_line_and_no_traceback(rig):
    rig.config.write_text("messenger:\n  transports:\n    a: {dsn: 'amqp://u:hunter2@h', bad: 1}\n")

    finished = rig.run("lint")

    assert finished.returncode == 2
    assert finished.stderr.startswith(f"Error: {rig.config}:3: Unknown key 'bad'.")
    assert finished.stderr.count("\n") == 1


@pytest.mark.parametrize("scheme", ["amqp", "redis", "postgresql", "mysql", "mongodb"])
def test_an_unreachable_broker_is_an_error_without_the_password(rig, scheme):
    dsn = f"{scheme}://user:hunter2@127.0.0.1:{free_port()}/db"
    rig.open({"work": {"dsn": dsn, "options": {"send_timeout": 1}}})

    for arguments in (["stats"], ["consume", "--until-empty"]):
        finished = rig.run(*arguments)
        assert finished.returncode == 1
        assert "127.0.0.1" in finished.stderr
        assert "hunter2" not in finished.stdout + finished.stderr
        assert "Traceback" not in finished.stderr


@on("sqlite", "filesystem", *SERVERS)
def test_failures_are_shown_retried_and_removed(rig, parked):
    first, second = (parked[f"RuntimeError: probe {number} failed"] for number in (0, 1))

    details = rig.run("failed:show", first).stdout
    assert '"number":0' in details
    assert "raise RuntimeError" in details
    assert rig.run("failed:retry", first).stdout == "Retried 1 message.\n"
    assert counts(rig) == (1, 3)
    assert rig.run("failed:remove", second, answers="n\n").returncode == 0
    assert counts(rig) == (1, 3)
    assert rig.run("failed:remove", second, "--force").stdout == "Removed 1 message.\n"
    assert rig.run("failed:retry", "--force").stdout == "Retried 2 messages.\n"
    assert counts(rig) == (3, 0)


def test_failures_are_filtered_and_previewed(rig, parked):
    assert len(as_json(rig, "failed:show", "--name", "probe.*")) == 3
    assert len(as_json(rig, "failed:show", "--max", 2)) == 2
    assert as_json(rig, "failed:show", "--stats")["probe.sent"] == 3
    assert "3 messages would be" in rig.run("failed:remove", "--name", "p*", "--dry-run").stdout
    assert rig.run("failed:remove", "--all").returncode == 1
    assert counts(rig) == (0, 4)

    rig.run("failed:retry", "--all", "--error", "PROBE 2")
    rig.run("failed:remove", "--all", "--force", "--name", "probe.sent")

    assert counts(rig) == (1, 1)


def test_a_message_cannot_drive_the_terminal(rig, parked):
    shown = rig.run("failed:show").stdout + rig.run("failed:show", *parked.values()).stdout

    assert "\x1b" not in shown
    assert r"\x1b[2J[red]" in shown


def test_debug_and_lint_need_no_broker(rig):
    dsn = f"amqp://user:hunter2@127.0.0.1:{free_port()}"
    transports = {"work": rig.exchange({"work": []}) | {"dsn": dsn, "peer": "symfony"}}
    rig.open(transports, routing={"probe.sent": "work", "probe.snt": "work"})

    debug, lint = rig.run("debug"), rig.run("lint")

    assert "ProbeSubscriber" in debug.stdout
    assert "hunter2" not in debug.stdout
    assert lint.returncode == 2
    for finding in ("php_class", "Did you mean 'probe.sent'?", "no binding_keys"):
        assert finding in lint.stdout


@on("sqlite", "rabbitmq")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_the_current_message_and_keeps_the_rest_in_order(rig, number):
    messenger = rig.open({"work": rig.queue("work")})
    messenger.dispatch_many(Probe(n, gate="go" if n == 200 else "") for n in range(400))
    worker = rig.start("consume")
    wait_until(lambda: 200 in rig.numbers("started"))

    worker.send_signal(number)
    wait_until(lambda: messenger.transport("work").count(rig.name("work")).ready == 199)
    rig.open_gate("go")

    assert worker.wait() == 0
    assert rig.numbers() == list(range(201))
    messenger.consume(until_empty=True)
    assert rig.numbers() == list(range(400))


def test_help_and_the_package_import_no_heavy_library():
    code = "import sys, bridge, bridge.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert not {"pydantic", "sqlalchemy", "kombu", "redis", "yaml"}.intersection(loaded)


def test_a_listing_works_in_an_ascii_locale(rig, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    messenger = rig.open({"work": rig.queue("work")})
    messenger.transport("work").send([Packet("żółw".encode(), {})])

    assert r"\u017c" in rig.run("peek", "work").stdout
