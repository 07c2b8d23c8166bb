"""Documents under `kv:<key>`, and their versions in one hash for each resource."""

import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from redis import RedisError

from bridge.errors import ConfigError, TransportError
from bridge.publish.events import Sync
from bridge.publish.targets.base import Params, Target, Written
from bridge.transports.drivers import Translating
from bridge.transports.dsn import Dsn
from bridge.transports.options import RedisOptions
from bridge.transports.redis.connecting import connect, leave_if_demoted
from bridge.transports.redis.urls import database_in_path, is_socket_file, options_in

# KEYS: the versions, then the documents. ARGV: the epoch, then version and JSON of each document.
# Returns the positions of the superseded ones.
_WRITE = """
local epoch, superseded = tonumber(ARGV[1]), {}
for i = 2, #KEYS do
    local version, json = ARGV[2 * i - 2], ARGV[2 * i - 1]
    local known = redis.call('HGET', KEYS[1], KEYS[i]) or '0:0'
    local known_epoch, known_version = string.match(known, '(%d+):(%d+)')
    known_epoch = tonumber(known_epoch)
    if known_epoch > epoch
        or (known_epoch == epoch and tonumber(known_version) > tonumber(version)) then
        superseded[#superseded + 1] = i - 2
    else
        redis.call('HSET', KEYS[1], KEYS[i], ARGV[1] .. ':' .. version)
        if json == '' then redis.call('DEL', KEYS[i]) else redis.call('SET', KEYS[i], json) end
    end
end
return superseded
"""


class RedisTarget(Target):
    def __init__(self, dsn: Dsn, root: Path) -> None:
        if dsn.segments and not (is_socket_file(dsn) or database_in_path(dsn)):
            raise ConfigError("The path of a Redis target is its database number, as in /0.")
        options = RedisOptions.parse({"send_timeout": 10, **options_in(dsn)})
        client, self.address = connect(dsn, options, root)
        self._client: Any = client
        self._write = client.register_script(_WRITE)
        self._translating = Translating(self.address, (RedisError, OSError), self._classify)

    def _classify(self, error: BaseException) -> type[TransportError]:
        leave_if_demoted(self._client, error)
        return TransportError

    def write(self, message: Sync) -> Written:
        keys = [_versions(message.resource), *(f"kv:{entry.key}" for entry in message.entries)]
        arguments: list[Any] = [message.epoch]
        for entry in message.entries:
            arguments += (entry.version, entry.data or "")
        with self._translating:
            positions: Any = self._write(keys, arguments)
        return Written([message.entries[position] for position in positions], {})

    def read(self, resource: str, params: Params, keys: Sequence[str]) -> list[str | None]:
        with self._translating:
            values = self._client.mget([f"kv:{key}" for key in keys])
        return [value and value.decode(errors="replace") for value in values]

    def keys(self, resource: str, params: Params) -> Iterator[list[str]]:
        cursor = None
        while cursor != 0:
            with self._translating:
                cursor, page = self._client.scan(cursor or 0, f"kv:{resource}:*", 1000)
            if page:
                yield [key.decode(errors="replace").removeprefix("kv:") for key in page]

    def token(self, resource: str, params: Params) -> str:
        with self._translating, self._client.pipeline() as pipeline:
            pipeline.hsetnx(_versions(resource), "token", secrets.token_hex(8))
            return str(pipeline.hget(_versions(resource), "token").execute()[1].decode())

    def close(self) -> None:
        self._client.connection_pool.disconnect()


def _versions(resource: str) -> str:
    return f"kv-versions:{resource}"
