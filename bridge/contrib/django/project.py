"""The one messenger of a Django project, built from its settings."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from django.conf import settings
from django.db import connections

from bridge.config.document import Document
from bridge.contrib.django.connections import refresh_connections, url_of
from bridge.contrib.django.outbox import join_atomic_block
from bridge.messenger import Messenger
from bridge.middleware.send import SendMiddleware

_lock = threading.RLock()
#: By the databases that it was built for: the test runner switches them after the checks.
_built: dict[object, Messenger] = {}
_stand_ins: list[Messenger] = []


def get_messenger() -> Messenger:
    """Built on first use, since its handlers import models."""
    if _stand_ins:
        return _stand_ins[-1]
    databases = tuple(it["NAME"] for it in connections.settings.values())
    with _lock:
        if databases not in _built:
            _built[databases] = adapt(Messenger(read_settings()))
        return _built[databases]


def read_settings(variables: Mapping[str, str] | None = None) -> Document:
    """`MESSENGER` is a path or a dict. Each of `DATABASES` is also one of the `connections:`."""
    root = Path(getattr(settings, "BASE_DIR", "."))
    config = getattr(settings, "MESSENGER", "config/messenger.yaml")
    if isinstance(config, Mapping):
        document = Document.from_dict(config, root)
    else:
        document = Document.from_file(root / config, variables)
    section = document.data.get("messenger")
    if isinstance(section, dict) and isinstance(section.get("connections") or {}, Mapping):
        urls = {alias: url_of(connections[alias]) for alias in connections}
        section["connections"] = {
            alias: url.render_as_string(hide_password=False).replace("%", "%%")
            for alias, url in urls.items()
            if url
        } | (section.get("connections") or {})
    return document


def adapt(messenger: Messenger) -> Messenger:
    for bus in messenger.buses.values():
        chain = [refresh_connections, *bus.middleware]
        for index, middleware in enumerate(chain):
            if isinstance(middleware, SendMiddleware):
                chain.insert(index, join_atomic_block)
                break
        bus.use(chain)
    return messenger


@contextmanager
def standing_in(messenger: Messenger) -> Iterator[None]:
    """For tests: `get_messenger` returns this one within the block."""
    _stand_ins.append(messenger)
    try:
        yield
    finally:
        _stand_ins.pop()
