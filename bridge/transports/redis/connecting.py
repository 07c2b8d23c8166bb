"""From a DSN to a client: one server, a socket file, or the primary that Sentinel names."""

from pathlib import Path
from typing import Any
from urllib.parse import unquote

from redis import ConnectionError, Redis, Sentinel
from redis.backoff import NoBackoff
from redis.retry import Retry

from bridge.errors import ConfigError
from bridge.transports.dsn import Dsn, join_host, parse_host
from bridge.transports.options import RedisOptions
from bridge.transports.redis.urls import is_socket_file

# An idle worker's read blocks for up to a quarter of a second.
_SHORTEST_READ_TIMEOUT = 1
_SENTINEL_TIMEOUT = 2
# Each queue's reader blocks on a connection of its own, so the number of queues is the bound.
_NO_CONNECTION_LIMIT = 2**31


def connect(
    dsn: Dsn, options: RedisOptions, root: Path, *, peer_is_symfony: bool = False
) -> tuple[Redis, str]:
    """A client that connects on first use, and its address."""
    shared: dict[str, Any] = {
        "protocol": 2,
        "socket_connect_timeout": options.timeout or min(options.send_timeout, 10),
        "socket_timeout": max(options.read_timeout or options.send_timeout, _SHORTEST_READ_TIMEOUT),
        # Once more for a connection that died while idle, and never after a timeout.
        "retry": Retry(NoBackoff(), 1, (ConnectionError,)),
        **_tls(dsn, options, root),
    }
    login = _login_in(dsn, peer_is_symfony)
    credentials = dict(zip(("password", "username"), reversed(login or options.auth), strict=False))
    settings: dict[str, Any] = {**shared, **credentials, "db": options.dbindex}
    settings["max_connections"] = _NO_CONNECTION_LIMIT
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
        # As in Symfony, `auth` is for the sentinels if the primary's login is before the @.
        spare_password = options.auth[-1] if login and options.auth else None
        asking = shared | quick | {"password": options.sentinel_auth or spare_password}
        sentinel: Any = Sentinel(hosts, sentinel_kwargs=asking, **settings)
        return sentinel.master_for(primary), f"{address}/{primary}{database}"
    if len(hosts) > 1:
        raise ConfigError("Several Redis hosts must be sentinels. Add ?sentinel_master=NAME.")
    return Redis(*hosts[0], **settings), address + database


def leave_if_demoted(client: Redis, error: BaseException) -> None:
    """After a failover the address leads to the new primary, and our connections to the old."""
    if "read only replica" in str(error):
        client.connection_pool.disconnect(inuse_connections=False)


def _login_in(dsn: Dsn, peer_is_symfony: bool) -> list[str]:
    """A password, or a user and a password. As in Symfony, a lone word is the password."""
    # `word:@` is a user without a password to other clients, and the password to Symfony.
    if dsn.user and dsn.password == "" and not peer_is_symfony:
        return [dsn.user, ""]
    return [part for part in (dsn.user, dsn.password) if part]


def _tls(dsn: Dsn, options: RedisOptions, root: Path) -> dict[str, Any]:
    if dsn.scheme != "rediss" and not options.tls:
        return {}
    tls = options.ssl
    return {
        "ssl": True,
        "ssl_cert_reqs": "required" if tls.verify_peer else "none",
        "ssl_check_hostname": tls.verify_peer and tls.verify_peer_name,
        "ssl_ca_certs": _tls_file(root, tls.cafile),
        "ssl_certfile": _tls_file(root, tls.local_cert),
        "ssl_keyfile": _tls_file(root, tls.local_pk),
    }


def _tls_file(root: Path, name: str | None) -> str | None:
    if not name:
        return None
    if not (root / name).is_file():
        raise ConfigError(f"There is no file {root / name}. Correct its path in the TLS options.")
    return str(root / name)
