"""From a DSN to a client: one server, a socket file, or the primary that Sentinel names."""

from pathlib import Path
from typing import Any
from urllib.parse import unquote

import hiredis
from redis import ConnectionError, Redis, Sentinel
from redis.backoff import NoBackoff
from redis.retry import Retry

from bridge.errors import ConfigError
from bridge.transports.dsn import Dsn, join_host, parse_host
from bridge.transports.options import RedisOptions

# An idle worker's read blocks for up to a quarter of a second.
_SHORTEST_READ_TIMEOUT = 1
_SENTINEL_TIMEOUT = 2


class Line:
    """One connection with the client's settings, outside the client's pool."""

    def __init__(self, client: Redis) -> None:
        pool: Any = client.connection_pool
        self._connection = pool.connection_class(**pool.connection_kwargs)
        self._connection.connect()  # Only this way of connecting asks the sentinels.

    def call(self, command: tuple[Any, ...]) -> Any:
        self._connection.send_packed_command([hiredis.pack_command(command)])
        return self._connection.read_response()

    def close(self) -> None:
        self._connection.disconnect()


def connect(dsn: Dsn, options: RedisOptions, root: Path) -> tuple[Redis, str]:
    """A client that connects on first use, and its address."""
    shared: dict[str, Any] = {
        "protocol": 2,
        "socket_connect_timeout": options.timeout or min(options.send_timeout, 10),
        "socket_timeout": max(options.read_timeout or options.send_timeout, _SHORTEST_READ_TIMEOUT),
        # Once more for a connection that died while idle, and never after a timeout.
        "retry": Retry(NoBackoff(), 1, (ConnectionError,)),
        **_tls(dsn, options, root),
    }
    settings = {**shared, **_credentials(dsn, options), "db": options.dbindex}
    database = f"?dbindex={options.dbindex}" if options.dbindex else ""
    if is_socket_file(dsn):
        return Redis(unix_socket_path=unquote(dsn.path), **settings), f"{dsn!r}{database}"
    primary = options.sentinel_master or options.redis_sentinel
    named = options.host if isinstance(options.host, dict | list) else [options.host or "localhost"]
    hosts = [
        (host, port or options.port or (26379 if primary else 6379))
        for host, port in dsn.hosts or [parse_host(str(entry)) for entry in named]
    ]
    address = f"{dsn.scheme}://{','.join(join_host(*host) for host in hosts)}"
    if primary:
        quick = dict.fromkeys(["socket_timeout", "socket_connect_timeout"], _SENTINEL_TIMEOUT)
        asking = shared | quick | {"password": options.sentinel_auth}
        sentinel: Any = Sentinel(hosts, sentinel_kwargs=asking, **settings)
        return sentinel.master_for(primary), f"{address}/{primary}{database}"
    if len(hosts) > 1:
        raise ConfigError("Several Redis hosts must be sentinels. Add ?sentinel_master=NAME.")
    return Redis(*hosts[0], **settings), address + database


def leave_if_demoted(client: Redis, error: BaseException) -> None:
    """After a failover the address leads to the new primary, and our connections to the old."""
    if "read only replica" in str(error):
        client.connection_pool.disconnect(inuse_connections=False)


def is_socket_file(dsn: Dsn) -> bool:
    return not dsn.hosts and len(dsn.path) > 1 and "host" not in dsn.query


def _credentials(dsn: Dsn, options: RedisOptions) -> dict[str, str | None]:
    # As in Symfony, a lone word before the @ is the password.
    given = [part for part in (dsn.user, dsn.password) if part] or options.auth
    return dict(zip(("password", "username"), reversed(given), strict=False))


def _tls(dsn: Dsn, options: RedisOptions, root: Path) -> dict[str, Any]:
    if dsn.scheme != "rediss" and not options.tls:
        return {}
    tls = options.ssl
    return {
        "ssl": True,
        "ssl_cert_reqs": "required" if tls.verify_peer else "none",
        "ssl_check_hostname": tls.verify_peer and tls.verify_peer_name,
        "ssl_ca_certs": tls.cafile and str(root / tls.cafile),
        "ssl_certfile": tls.local_cert and str(root / tls.local_cert),
        "ssl_keyfile": tls.local_pk and str(root / tls.local_pk),
    }
