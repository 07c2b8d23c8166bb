import asyncio
import shutil
from typing import Annotated
from urllib.parse import urlsplit

import httpx
import pytest
from fastapi import Depends, FastAPI

from bridge import MessageBus
from bridge.config.tree import ConfigTree
from bridge.contrib.fastapi import get_bus, get_messenger, messenger_lifespan
from bridge.testing.rig import wait_until
from tests.support.apps import Ping, on, on_all_databases
from tests.support.projects import ROOT, http, run, started, write
from tests.support.servers import free_port

MANAGE = ("python", "manage.py")
CONSUME = ("consume", "--all", "--until-empty")


def example(name, folder):
    ignored = shutil.ignore_patterns("var", "*.db*")
    return shutil.copytree(ROOT / "examples" / name, folder / name, ignore=ignored)


def test_the_fastapi_example_sends_only_what_is_committed(tmp_path):
    folder, port = example("fastapi_shop", tmp_path), free_port()
    with started(folder, "uvicorn", "fastapi_shop.api:app", "--port", port) as (_, log):
        url = f"http://127.0.0.1:{port}/orders?quantity="
        statuses = [http("POST", f"{url}{quantity}").status for quantity in (1, 99, 2)]

    output = run(folder, "messenger", "-c", "messenger.yaml", *CONSUME)

    assert statuses == [200, 409, 200]
    assert output.count("Confirmed order") == 2
    assert "Application shutdown complete" in log()


def test_a_fastapi_test_brings_its_own_messenger(testbed):
    config = {"buses": {"events": None}, "transports": {"a": "%env(X)%"}, "routing": {"*": "a"}}
    messenger = testbed.add(ConfigTree.from_dict({"messenger": config}, ROOT))
    app = FastAPI(lifespan=messenger_lifespan("missing.yaml"))
    app.dependency_overrides[get_messenger] = lambda: messenger

    @app.post("/")
    async def ping(bus: Annotated[MessageBus, Depends(get_bus("events"))]):
        await bus.dispatch_async(Ping(5))

    async def post():
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app))
        async with app.router.lifespan_context(app), client:
            return await client.post("http://app/")

    assert asyncio.run(post()).status_code == 200
    assert [it.message for it in messenger.sent] == [Ping(5)]


@pytest.fixture
def django_shop(tmp_path, broker):
    folder, url = example("django_shop", tmp_path), urlsplit(broker.dsn)
    if url.scheme != "sqlite":
        database = {
            "ENGINE": f"django.db.backends.{url.scheme}",
            "NAME": url.path[1:],
            "USER": url.username,
            "HOST": url.hostname,
            "PORT": url.port,
            "CONN_MAX_AGE": 600,
            "CONN_HEALTH_CHECKS": True,
        }
        with (folder / "django_shop/settings.py").open("a") as settings:
            settings.write(f"DATABASES = {{'default': {database}}}\n")
            settings.write("import pymysql; pymysql.install_as_MySQLdb()\n")
    config = folder / "messenger.yaml"
    config.write_text(config.read_text().replace("=outbox", f"=outbox{free_port()}"))
    run(folder, *MANAGE, "migrate")
    return folder


ATOMIC = """
from contextlib import suppress
from asgiref.sync import async_to_sync
from django.db import transaction
from bridge.contrib.django import get_messenger
from django_shop.messages import OrderPlaced

messenger = get_messenger()
messenger.setup_transports()
with suppress(KeyError), transaction.atomic():
    messenger.dispatch(OrderPlaced(1))
    raise KeyError
with transaction.atomic():
    messenger.dispatch_many([OrderPlaced(2), OrderPlaced(3)])
    with suppress(KeyError), transaction.atomic():
        messenger.dispatch(OrderPlaced(4))
        raise KeyError
    assert messenger.transport("orders").count("default").ready == 0
with suppress(KeyError), transaction.atomic():
    async_to_sync(messenger.dispatch_async)(OrderPlaced(6))
    raise KeyError
with transaction.atomic():
    async_to_sync(messenger.dispatch_async)(OrderPlaced(5))
"""


def confirmed(output):
    return [int(it.split()[-1]) for it in output.splitlines() if it.startswith("Confirmed")]


@on_all_databases
@pytest.mark.parametrize("has_outbox", [True, False])
def test_what_django_rolls_back_is_not_sent(django_shop, has_outbox):
    config = django_shop / "messenger.yaml"
    if not has_outbox:
        config.write_text(config.read_text().replace(", outbox: outbox", ""))

    run(django_shop, *MANAGE, "shell", "-c", ATOMIC)

    relayed = run(django_shop, *MANAGE, "messenger", "consume", "outbox", "--until-empty")
    assert f"{3 if has_outbox else 0} handled" in relayed
    assert confirmed(run(django_shop, *MANAGE, "messenger", *CONSUME)) == [2, 3, 5]


FORK_IN_ATOMIC = """
import os
from django.db import transaction
from bridge.contrib.django import get_messenger
from django_shop.messages import OrderPlaced

with transaction.atomic():
    if not os.fork():
        get_messenger().dispatch(OrderPlaced(1))
        os._exit(0)
    os.wait()
"""


@on("postgresql")
def test_a_child_forked_in_an_atomic_block_does_not_wait_for_its_parents_commit(django_shop):
    config = django_shop / "messenger.yaml"
    config.write_text(config.read_text().replace(", outbox: outbox", ""))

    run(django_shop, *MANAGE, "shell", "-c", FORK_IN_ATOMIC)

    assert confirmed(run(django_shop, *MANAGE, "messenger", *CONSUME)) == [1]


@on("postgresql")
def test_the_django_example_outlasts_its_database_connection(django_shop, broker):
    port = free_port()
    url = f"http://127.0.0.1:{port}/orders/"
    with (
        started(django_shop, *MANAGE, "runserver", port, "--noreload", "--nothreading"),
        started(django_shop, *MANAGE, "messenger", "run") as (_, log),
    ):
        first = int(http("POST", url + "1").data)
        assert http("POST", url + "99").status == 400
        wait_until(lambda: confirmed(log()))
        broker.restart()
        second = int(http("POST", url + "2").data)
        wait_until(lambda: second in confirmed(log()))

    assert set(confirmed(log())) == {first, second}
    assert "failed, retry" not in log()


def test_djangos_check_names_a_mistake_in_the_file(django_shop):
    write(django_shop, {"messenger.yaml": "messenger: {transport: {}}"})

    assert "messenger.yaml:1: Unknown key" in run(django_shop, *MANAGE, "check", status=1)


def test_the_pytest_fixture_stands_in_under_django(django_shop):
    test = """
        import django
        from django.db import transaction
        from django.test import Client

        django.setup()

        def test_ordering(messenger):
            for quantity in (1, 99):
                Client().post(f"/orders/{quantity}", headers={"host": "localhost"})
            messenger.drain()

            from django_shop.models import Order

            assert len(messenger.sent) == 1
            assert Order.objects.get().is_confirmed
    """
    write(django_shop, {"test_shop.py": test})

    assert "1 passed" in run(django_shop, "pytest", DJANGO_SETTINGS_MODULE="django_shop.settings")
    assert not (django_shop / "broker.db").exists()


@pytest.mark.parametrize("outbox", [", outbox: outbox", ""])
def test_djangos_own_tests_reach_no_broker(django_shop, outbox):
    test = """
        from django.test import TestCase

        from bridge.contrib.django import MessengerTestMixin, get_messenger
        from django_shop.messages import OrderPlaced
        from django_shop.models import Order

        class Careless(TestCase):
            def test_sending(self):
                get_messenger().dispatch(OrderPlaced(1))

        class Careful(MessengerTestMixin, TestCase):
            def test_ordering(self):
                self.client.post("/orders/1")
                self.client.post("/orders/99")
                self.assertEqual(self.messenger.drain(), 1 + OUTBOX)
                self.assertTrue(Order.objects.get().is_confirmed)
    """
    config = django_shop / "messenger.yaml"
    config.write_text(config.read_text().replace(", outbox: outbox", outbox))
    write(django_shop, {"django_shop/tests.py": test.replace("OUTBOX", str(bool(outbox)))})

    assert "Ran 2 tests" in run(django_shop, *MANAGE, "test")
    assert [it.name for it in django_shop.glob("*db*")] == ["shop.db"]


def test_a_django_service_can_be_checked_against_another(django_shop):
    other = ROOT / "examples/fastapi_shop/messenger.yaml"

    assert "fit together" in run(django_shop, "messenger", "lint", "messenger.yaml", other)
    assert "shop.order.placed" in run(django_shop, *MANAGE, "messenger", "graph")
    assert "shop.order.placed" in run(django_shop, *MANAGE, "messenger", "asyncapi")
