import os
from contextlib import ExitStack

import pytest

from bridge.testing import Broker
from bridge.testing.rig import Rig
from tests.support.catalogue import Catalogue
from tests.support.servers import ALTERNATIVES, SERVERS, NotInstalled, OpenSearch

KINDS = {**SERVERS, **ALTERNATIVES, "opensearch": OpenSearch}
QUORUM = {"arguments": {"x-queue-type": "quorum"}}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests of one slow-starting server share a pytest process, and so share the server."""
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        name = params.get("target") or params.get("broker") or getattr(item.cls, "broker_name", "")
        if name.startswith(("rabbitmq", "opensearch")):
            item.add_marker(pytest.mark.xdist_group(name))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI allows no skip: {report.longrepr}"
    return report


def started(stack, server):
    try:
        return stack.enter_context(server)
    except NotInstalled as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def servers():
    """`servers(name)` starts that server on first use, and keeps it for the session."""
    running = {}
    with ExitStack() as stack:

        def get(name):
            if name not in running:
                running[name] = started(stack, KINDS[name]())
            return running[name]

        yield get


@pytest.fixture
def own_server():
    """`own_server(Redis())` starts a server that this test may break."""
    with ExitStack() as stack:
        yield lambda server: started(stack, server)


@pytest.fixture
def broker(request, servers, tmp_path):
    """SQLite, unless the test is parametrized with `on(...)` or its class sets `broker_name`."""
    name = getattr(request, "param", None) or getattr(request.cls, "broker_name", "sqlite")
    embedded = {
        "in-memory": "in-memory://",
        "sqlite": f"sqlite:///{tmp_path}/broker.db",
        "filesystem": f"filesystem://{tmp_path}/queues",
    }
    if name in embedded:
        return Broker(embedded[name])
    server = servers(name.removesuffix("-quorum"))
    return Broker(server.dsn, server.restart, queue_options=QUORUM if "quorum" in name else {})


@pytest.fixture
def rig(broker, tmp_path):
    with Rig(broker, tmp_path) as rig:
        yield rig


@pytest.fixture
def target(request, servers, tmp_path):
    name = getattr(request, "param", "sqlite")
    return f"sqlite:///{tmp_path}/target.db" if name == "sqlite" else servers(name).dsn


@pytest.fixture
def catalogue(rig, target):
    return Catalogue(rig, target)
