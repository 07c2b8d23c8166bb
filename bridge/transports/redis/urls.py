"""Reads the URLs that managed services write for other Redis clients, as our options."""

from collections.abc import Mapping
from typing import Any

from bridge.errors import ConfigError
from bridge.transports.dsn import Dsn
from bridge.validation import merge

_OPTIONS = {"db": "dbindex", "socket_timeout": "read_timeout", "socket_connect_timeout": "timeout"}
_TLS_OPTIONS = {
    "ssl_ca_certs": "cafile",
    "ssl_certfile": "local_cert",
    "ssl_keyfile": "local_pk",
    "ssl_check_hostname": "verify_peer_name",
}
# These tune another client. We keep connections alive, try again and decode by ourselves.
_OF_OTHER_CLIENTS = (
    "decode_responses",
    "family",
    "health_check_interval",
    "protocol",
    "retry_on_timeout",
    "socket_keepalive",
)
# For a client, an optional certificate is checked just as a required one.
_VERIFIES_PEER = {"required": True, "optional": True, "none": False}


def is_socket_file(dsn: Dsn) -> bool:
    return not dsn.hosts and len(dsn.path) > 1 and "host" not in dsn.query


def database_in_path(dsn: Dsn) -> str | None:
    """The number of a path such as /0."""
    path = dsn.path.strip("/")
    return path if path.isdecimal() and not is_socket_file(dsn) else None


def options_in(dsn: Dsn) -> dict[str, Any]:
    """The query and any database number in the path, with Symfony's names for redis-py's."""
    options = {_OPTIONS.get(name, name): value for name, value in dsn.query.items()}
    for name in _OF_OTHER_CLIENTS:
        options.pop(name, None)
    if isinstance(options.get("ssl"), str):
        options["tls"] = options.pop("ssl")
    if database := database_in_path(dsn):
        named = options.setdefault("dbindex", database)
        if named != database:
            raise ConfigError(
                f"The path names database {database}, and the query {named}. Keep one. "
                f"For a stream of that name, write ?stream={database}."
            )
    tls = _take_tls_options(options)
    if tls and dsn.scheme != "rediss" and "tls" not in options:
        raise ConfigError("The DSN has ssl_ options, but redis:// uses no TLS. Write rediss://.")
    return merge(options, {"ssl": tls}) if tls else options


def _take_tls_options(options: dict[str, Any]) -> Mapping[str, Any]:
    tls = {ours: options.pop(theirs) for theirs, ours in _TLS_OPTIONS.items() if theirs in options}
    if "ssl_cert_reqs" in options:
        given = str(options.pop("ssl_cert_reqs"))
        level = given.lower().removeprefix("cert_")
        if level not in _VERIFIES_PEER:
            raise ConfigError(f"'ssl_cert_reqs' cannot be '{given}'. Write required or none.")
        tls["verify_peer"] = _VERIFIES_PEER[level]
    return tls
