import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from bridge.publish import Reader
from tests.support.apps import on
from tests.support.servers import SERVERS

ROOT = Path(__file__).parent.parent


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    finished = subprocess.run(
        command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@on("sqlite", "filesystem", *SERVERS)
def test_the_demo_runs_with_only_the_dsn_changed(broker):
    output = python("examples/demo.py", MESSENGER_TRANSPORT_DSN=broker.dsn)

    assert "Order 1 has invoice INV-0001" in output
    assert "retry 1" in output
    assert "[Buy now]" in output
    assert "Mailed the receipt of order 2" in output
    assert re.search(r"shop.order.placed +billing +1 .* we do not invoice in XYZ", output)


@pytest.mark.parametrize("command", ["debug", "stats", "lint"])
def test_the_starting_configuration_works(command):
    assert python("-m", "bridge", command)


def test_lint_names_what_only_unhandled_keeps_local():
    output = python("-m", "bridge", "-c", "examples/shop/messenger.yaml", "lint")

    assert "shop.receipt.requested stays local" in output


@on("rabbitmq")
def test_a_storefront_without_the_database_applies_the_catalogues_messages(broker, tmp_path):
    shared = {"MESSENGER_TRANSPORT_DSN": broker.dsn}
    catalogue = shared | {"APP_ENV": "split", "DATABASE_URL": f"sqlite:///{tmp_path}/source.db"}
    storefront = shared | {"STORAGE_DSN": f"sqlite:///{tmp_path}/storage.db"}
    with closing(sqlite3.connect(tmp_path / "source.db")) as database:
        database.executescript((ROOT / "examples/catalogue/schema.sql").read_text())

    for service, environment, *arguments in [
        ("storefront", storefront, "setup-transports"),
        ("catalogue", catalogue, "publish:setup"),
        ("catalogue", catalogue, "import"),
        ("catalogue", catalogue, "consume", "--all", "--until-empty"),
        ("storefront", storefront, "consume", "--until-empty"),
    ]:
        python(
            "-m", "bridge", "-c", f"examples/{service}/messenger.yaml", *arguments, **environment
        )

    with Reader(storefront["STORAGE_DSN"]) as reader:
        assert reader.get("product", 2, store="AT", locale="de_DE")["name"] == "Becher"


def test_the_examples_fit_together():
    files = [
        f"examples/{it}/messenger.yaml" for it in ("shop", "billing", "catalogue", "storefront")
    ]

    assert "fit together" in python("-m", "bridge", "lint", "--strict", *files, APP_ENV="split")
