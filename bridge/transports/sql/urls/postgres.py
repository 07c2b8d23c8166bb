"""Turns the spellings of Prisma, asyncpg, pg8000, JDBC and Node into libpq's."""

import ssl
from dataclasses import replace
from math import ceil

from bridge.errors import ConfigError
from bridge.transports.sql.endpoint import Endpoint
from bridge.transports.sql.urls.query import NO, YES, Query

PRODUCT = "PostgreSQL"

_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_SSLMODE = {mode: mode for mode in _MODES} | {"no-verify": "require"}
_SSL = _SSLMODE | dict.fromkeys(YES, "require") | dict.fromkeys(NO, "disable")
_SOCKET_FILE = "/.s.PGSQL."


def read(endpoint: Endpoint, query: Query) -> Endpoint:
    from psycopg.pq import Conninfo

    # Labels that Supabase adds for its own statistics.
    query.ignore("supa", "workaround")
    query.ignore("client_encoding")
    url = endpoint.url
    host, port = _host_and_port(query, url.host, url.port)
    # Neon marks its pooler in the host's name.
    is_behind_pooler = bool(query.flag("pgbouncer")) or "-pooler." in (host or "")
    is_socket = host is not None and host.startswith("/")
    timeout = query.seconds("connect_timeout", "timeout")
    settings = {
        "host": host if is_socket else None,
        "connect_timeout": str(ceil(timeout)) if timeout else None,
        "options": _session_options(query, is_behind_pooler),
        **_tls(query),
    }
    url = url.create(
        url.drivername,
        username=query.text("user") or url.username,
        password=query.text("password") or url.password,
        host=None if is_socket else host,
        port=port,
        database=query.text("dbname", "database") or url.database,
    )
    for option in Conninfo.get_defaults():
        name = option.keyword.decode()
        if name not in settings:
            settings[name] = query.text(name)
    url = url.set(query={name: value for name, value in settings.items() if value is not None})
    return replace(endpoint, url=url, is_behind_pooler=is_behind_pooler)


def _host_and_port(
    query: Query, host: str | None, port: int | None
) -> tuple[str | None, int | None]:
    host = query.text("host", "unix_sock", "socket") or host
    if host and _SOCKET_FILE in host:
        folder, _, number = host.rpartition(_SOCKET_FILE)
        query.add_defaults([("port", number)])
        host = folder
    return host, query.number("port") or port


def _tls(query: Query) -> dict[str, str | None]:
    mode, short_mode = query.choice("sslmode", _SSLMODE), query.choice("ssl", _SSL)
    if mode and short_mode and (mode == "disable") != (short_mode == "disable"):
        raise ConfigError("The DSN's 'ssl' and 'sslmode' contradict each other. Keep one.")
    mode = max(filter(None, (mode, short_mode)), key=_MODES.index, default=None)
    authority, certificate = query.text("sslrootcert"), query.text("sslcert")
    is_strict = query.choice("sslaccept", {"strict": True, "accept_invalid_certs": False})
    if is_strict is not None and not authority and "sslkey" not in query:
        # In Prisma's URLs, `sslcert` is the authority and not the client's certificate.
        authority, certificate = certificate if is_strict else None, None
    if is_strict and mode != "disable":
        mode, authority = "verify-full", authority or "system"
    if authority == "system" and mode in (None, "verify-full"):
        # The libpq in psycopg's wheel does not know where this system keeps its authorities.
        mode, authority = "verify-full", ssl.get_default_verify_paths().cafile or authority
    return {"sslmode": mode, "sslrootcert": authority, "sslcert": certificate}


def _session_options(query: Query, is_behind_pooler: bool) -> str | None:
    options = [query.command("options")]
    # Prisma names one schema, exactly. A search path is a list that the server reads.
    schema, path = query.text("schema"), query.text("search_path", "currentSchema")
    if schema and not (is_behind_pooler and schema == "public"):
        path = '"{}"'.format(schema.replace('"', '""'))
    for setting, value in {"search_path": path, "role": query.text("assume_role")}.items():
        if value and is_behind_pooler:
            raise ConfigError(
                f"A pooler cannot keep the {setting} {value} for us. Remove it from the DSN, and "
                f"run ALTER ROLE ... SET {setting} for the user that connects."
            )
        if value:
            escaped = value.replace("\\", "\\\\").replace(" ", "\\ ")
            options.append(f"-c {setting}={escaped}")
    return " ".join(filter(None, options)) or None
