"""Reads the spellings of MySQL's own client, its option files, PyMySQL, Prisma, JDBC and Node."""

import configparser
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from sqlalchemy import URL

from bridge.errors import ConfigError
from bridge.transports.sql.endpoint import Endpoint, Tls, TlsMode
from bridge.transports.sql.urls.query import NO, YES, Query

PRODUCT = "MySQL"

_MODES = {mode.name: mode for mode in TlsMode} | {
    "disable": TlsMode.DISABLED,
    "prefer": TlsMode.PREFERRED,
    "require": TlsMode.REQUIRED,
    "verify-full": TlsMode.VERIFY_IDENTITY,
}
_SWITCH = {
    **dict.fromkeys(YES, TlsMode.VERIFY_IDENTITY),
    **dict.fromkeys(NO, TlsMode.DISABLED),
    **_MODES,
    "skip-verify": TlsMode.REQUIRED,
    '{"rejectUnauthorized":true}': TlsMode.VERIFY_IDENTITY,
    '{"rejectUnauthorized":false}': TlsMode.REQUIRED,
}
_ACCEPT = {"strict": TlsMode.VERIFY_IDENTITY, "accept_invalid_certs": TlsMode.REQUIRED}
_CHECKS = {
    **dict.fromkeys((*YES, "required", "CERT_REQUIRED"), True),
    **dict.fromkeys((*NO, "none", "CERT_NONE"), False),
}
#: Options that are on or off, and the mode that each asks for when it is on.
_FLAGS = {
    "ssl_disabled": TlsMode.DISABLED,
    "requireSSL": TlsMode.REQUIRED,
    "verifyServerCertificate": TlsMode.VERIFY_CA,
    "ssl_verify_server_cert": TlsMode.VERIFY_IDENTITY,
}
_TEXTS = ("sql_mode", "collation", "program_name", "bind_address")
_TIMEOUTS = ("connect_timeout", "read_timeout", "write_timeout")


def read(endpoint: Endpoint, query: Query) -> Endpoint:
    url = _located(endpoint.url, query)
    # We always reconnect, and always speak full UTF-8.
    query.ignore("reconnect", "autoReconnect", "default-character-set", "encoding")
    settings: dict[str, object] = {name: query.text(name) for name in _TEXTS}
    settings["init_command"] = query.command("init_command")
    settings |= {name: query.seconds(name) for name in _TIMEOUTS}
    tls = _tls(query)
    if tls.mode == TlsMode.PREFERRED and "unix_socket" in url.query:
        tls = replace(tls, mode=TlsMode.DISABLED)  # As in MySQL's client: a socket is private.
    return replace(
        endpoint,
        url=url.update_query_dict({"charset": "utf8mb4"}),
        tls=tls,
        settings=tuple((name, value) for name, value in settings.items() if value is not None),
    )


def with_option_file(url: URL) -> URL:
    """Another engine's URL, completed with the server and database of its option file."""
    return _located(url, Query(PRODUCT, url.query)) if "read_default_file" in url.query else url


def _located(url: URL, query: Query) -> URL:
    socket = query.text("unix_socket", "socket", "socketPath")
    group = query.text("read_default_group") or "client"
    if path := query.text("read_default_file"):
        query.add_defaults(_option_file(path, group))
    named_host, named_port = query.text("host"), query.number("port")
    user, password = query.text("user"), query.text("password", "passwd")
    database = query.text("database", "db")
    host = url.host or named_host
    socket_in_file = query.text("socket")
    if host in (None, "localhost"):  # As in MySQL's client, any other host means TCP.
        socket = socket or socket_in_file
    if host and host.startswith("/"):
        host, socket = None, host
    return URL.create(
        url.drivername,
        username=url.username or user,
        password=url.password or password,
        host=host,
        port=url.port or named_port,
        database=url.database or database,
        query={"unix_socket": socket} if socket else {},
    )


@lru_cache
def _option_file(path: str, group: str) -> tuple[tuple[str, str], ...]:
    parser = configparser.RawConfigParser(allow_no_value=True, strict=False)
    try:
        parser.read_string(Path(path).expanduser().read_text())
        options = parser.items(group)
    except (OSError, configparser.Error) as error:
        # A parser's own text would quote a line, which may hold the password.
        raise ConfigError(
            f"'read_default_file' needs a readable file with a group [{group}], and {path} is "
            f"none ({type(error).__name__})."
        ) from None
    return tuple((name, "true" if value is None else _unquoted(value)) for name, value in options)


def _unquoted(value: str) -> str:
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return value[1:-1] if is_quoted else value


def _tls(query: Query) -> Tls:
    ca, capath = query.text("ssl_ca", "sslrootcert"), query.text("ssl_capath")
    cert, key = query.text("ssl_cert"), query.text("ssl_key")
    if "sslaccept" in query and not key and not ca:
        # In Prisma's URLs, `sslcert` is the authority and not the client's certificate.
        ca, cert = cert, None
    if key and not cert:
        raise ConfigError("'ssl_key' needs the client's certificate as 'ssl_cert'. Add that.")
    cipher = query.text("ssl_cipher")
    mode = _mode(query, has_authority=bool(ca or capath), needs_tls=bool(cert or cipher))
    ca = None if ca == "system" else ca
    return Tls(mode, ca, capath, cert, key, query.text("ssl_key_password"), cipher)


def _mode(query: Query, *, has_authority: bool, needs_tls: bool) -> TlsMode:
    """The strictest that any option asks for. With an authority, the server is checked."""
    stated = [
        query.choice("ssl_mode", _MODES),
        query.choice("ssl", _SWITCH),
        query.choice("tls", _SWITCH),
        query.choice("sslaccept", _ACCEPT),
    ]
    stated += [mode for name, mode in _FLAGS.items() if query.flag(name)]
    if (uses_ssl := query.flag("useSSL")) is not None:
        stated.append(TlsMode.REQUIRED if uses_ssl else TlsMode.DISABLED)
    host_checks = {query.flag("ssl_verify_identity"), query.flag("ssl_check_hostname")}
    checks_certificate = query.choice("ssl_verify_cert", _CHECKS)
    if True in host_checks:
        stated.append(TlsMode.VERIFY_IDENTITY)
    if checks_certificate:
        stated.append(TlsMode.VERIFY_CA)
    modes = set(filter(None, stated))
    if TlsMode.DISABLED in modes:
        if len(modes) > 1:
            raise ConfigError("The DSN both disables TLS and asks for it. Keep only 'ssl_mode'.")
        return TlsMode.DISABLED
    if has_authority and checks_certificate is not False:
        checks_host = not modes and False not in host_checks
        modes.add(TlsMode.VERIFY_IDENTITY if checks_host else TlsMode.VERIFY_CA)
    if has_authority or needs_tls or False in host_checks:
        modes.add(TlsMode.REQUIRED)
    return max(modes, default=TlsMode.PREFERRED)
