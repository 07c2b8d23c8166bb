"""The bindings of an exchange: a set, and a key that changes whenever the set does."""

import json
import secrets
from collections.abc import Collection
from contextlib import suppress

from bridge.errors import TransportError
from bridge.routing.topics import Binding
from bridge.transports.redis import scripts
from bridge.transports.redis.writer import Writer


class BindingSet:
    def __init__(self, writer: Writer, exchange: str | None) -> None:
        self._writer = writer
        self._key = f"{exchange}__bindings"
        self._version_key = f"{self._key}_version"

    def version(self) -> object:
        """Either key can be deleted without the other, so it takes both into account."""
        version, size = self._writer.call(("GET", self._version_key), ("SCARD", self._key))
        if version is None and size:
            with suppress(TransportError):  # Until it is written, every send reads the bindings.
                self._writer.call(("SET", self._version_key, secrets.token_hex(8)))
            return object()
        return version, size

    def read(self) -> list[Binding]:
        [members] = self._writer.call(("SMEMBERS", self._key))
        return [(queue, key) for queue, key in json.loads(b"[%b]" % b",".join(members))]

    def add(self, bindings: Collection[Binding]) -> None:
        if set(bindings).difference(self.read()):
            self._change("SADD", bindings)

    def remove(self, bindings: Collection[Binding]) -> None:
        self._change("SREM", bindings)

    def _change(self, command: str, bindings: Collection[Binding]) -> None:
        arguments = [command, secrets.token_hex(8), *map(json.dumps, bindings)]
        self._writer.write(scripts.CHANGE_BINDINGS, [self._key, self._version_key], arguments)
