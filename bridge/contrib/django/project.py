"""The one messenger of a Django project, built from its settings."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from django.conf import settings
from django.core import mail
from django.db import connections

from bridge.config.tree import ConfigTree
from bridge.contrib.django.connections import dsn_of, refresh_connections, url_of
from bridge.contrib.django.outbox import join_atomic_block
from bridge.messenger import Messenger
from bridge.middleware.send import SendMiddleware
from bridge.testing.testbed import InMemoryMessenger, Testbed

_lock = threading.RLock()
#: By whether tests are running.
_built: dict[bool, Messenger] = {}
_stand_ins: list[Messenger] = []


def get_messenger() -> Messenger:
    """Built on first use, since its handlers import models. In tests it reaches no broker."""
    if _stand_ins:
        return _stand_ins[-1]
    is_test = hasattr(mail, "outbox")  # Which every runner of Django tests sets.
    with _lock:
        if is_test not in _built:
            _built[is_test] = _in(Testbed()) if is_test else _adapted(Messenger(_read_settings()))
        return _built[is_test]


@contextmanager
def in_memory(testbed: Testbed) -> Iterator[InMemoryMessenger]:
    """Within the block, `get_messenger` returns a fresh messenger on this testbed."""
    _stand_ins.append(messenger := _in(testbed))
    try:
        yield messenger
    finally:
        _stand_ins.pop()


class MessengerTestMixin:
    """Gives each test of a TestCase its own `self.messenger`."""

    messenger: InMemoryMessenger

    def setUp(self) -> None:
        super().setUp()  # type: ignore[misc]
        enter = self.enterContext  # type: ignore[attr-defined]
        self.messenger = enter(in_memory(enter(Testbed())))


def config_path() -> Path | None:
    """None if `MESSENGER` is a dict."""
    config = getattr(settings, "MESSENGER", "config/messenger.yaml")
    return None if isinstance(config, Mapping) else _base_dir() / config


def add_databases(tree: ConfigTree) -> ConfigTree:
    """Each of `DATABASES` is also one of the `connections:`."""
    section = tree.data.get("messenger")
    if isinstance(section, dict) and isinstance(section.get("connections") or {}, Mapping):
        urls = {alias: url_of(connections[alias]) for alias in connections}
        section["connections"] = {
            alias: dsn_of(url).replace("%", "%%") for alias, url in urls.items() if url
        } | (section.get("connections") or {})
    return tree


def _base_dir() -> Path:
    return Path(getattr(settings, "BASE_DIR", "."))


def _read_settings(**variables: str) -> ConfigTree:
    if path := config_path():
        return add_databases(ConfigTree.from_file(path, variables))
    return add_databases(ConfigTree.from_dict(settings.MESSENGER, _base_dir()))


def _in(testbed: Testbed) -> InMemoryMessenger:
    _adapted(messenger := testbed.add(_read_settings(APP_ENV="test")))
    return messenger


def _adapted(messenger: Messenger) -> Messenger:
    for bus in messenger.buses.values():
        chain = [refresh_connections, *bus.middleware]
        for index, middleware in enumerate(chain):
            if isinstance(middleware, SendMiddleware):
                chain.insert(index, join_atomic_block)
                break
        bus.use(chain)
    return messenger
