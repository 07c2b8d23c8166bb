"""Connections through PyMySQL and aiomysql, which differ in their options and in their TLS."""

import ssl
from functools import partial
from typing import Any

import pymysql
from pymysql.constants import CLIENT, CR
from pymysql.converters import escape_string
from sqlalchemy import Engine, event

from bridge.errors import ConfigError
from bridge.transports.sql.connectors.base import Connector, at_most_the_timeout
from bridge.transports.sql.endpoint import Tls, TlsMode


def agree_on_tls(connection: Any, mode: TlsMode) -> bool:
    """Whether to encrypt. Left alone, aiomysql and older PyMySQL fall back to clear text."""
    if mode >= TlsMode.PREFERRED and connection.server_capabilities & CLIENT.SSL:
        return True
    if mode >= TlsMode.REQUIRED:
        raise pymysql.OperationalError(
            CR.CR_SSL_CONNECTION_ERROR, "The DSN requires TLS, and the server does not offer it."
        )
    connection.client_flag &= ~CLIENT.SSL
    return False


class _Connection(pymysql.Connection):  # type: ignore[misc]
    def __init__(self, tls_mode: TlsMode, **arguments: Any) -> None:
        self._tls_mode = tls_mode
        super().__init__(**arguments)

    def _request_authentication(self) -> None:
        self.ssl = agree_on_tls(self, self._tls_mode)
        super()._request_authentication()


class _LimitedConnection(_Connection):
    """PyMySQL reads its timeouts at each use of the socket, so they can follow the borrower's."""

    def __init__(self, tls_mode: TlsMode, **arguments: Any) -> None:
        self._configured = arguments.get("read_timeout"), arguments.get("write_timeout")
        arguments["connect_timeout"] = at_most_the_timeout(arguments.get("connect_timeout"))
        super().__init__(tls_mode, **arguments)

    def _get_server_information(self) -> None:
        self._set_timeouts()
        super()._get_server_information()

    def _execute_command(self, command: int, sql: str | bytes) -> None:
        self._set_timeouts()
        super()._execute_command(command, sql)

    def _set_timeouts(self) -> None:
        self._read_timeout, self._write_timeout = map(at_most_the_timeout, self._configured)


class MysqlConnector(Connector):
    def connect(self, driver: Any, arguments: dict[str, Any]) -> Any:
        return _Connection(**self._with_settings(arguments))

    def connect_with_deadlines(self, driver: Any, arguments: dict[str, Any]) -> Any:
        return _LimitedConnection(**self._with_settings(arguments))

    def connect_async(self, driver: Any, arguments: dict[str, Any]) -> Any:
        from bridge.transports.sql.connectors.mysql_async import connect

        arguments = self._with_settings(arguments)
        if "bind_address" in arguments:
            raise ConfigError(
                "MySQL's async driver has no option 'bind_address'. Remove it from the DSN, or "
                "let the handlers take a Session."
            )
        if "sql_mode" in arguments:  # Unlike PyMySQL, aiomysql does not quote it.
            arguments["sql_mode"] = f"'{escape_string(arguments['sql_mode'])}'"
        return driver.connect(async_creator_fn=partial(connect, **arguments))

    def sever(self, connection: Any) -> None:
        connection.sever()

    def prepare(self, engine: Engine) -> None:
        if collation := dict(self.endpoint.settings).get("collation"):
            # After SQLAlchemy's own SET NAMES, which resets the collation.
            @event.listens_for(engine, "connect")
            def set_collation(connection: Any, _: object) -> None:
                cursor = connection.cursor()
                cursor.execute("SET NAMES utf8mb4 COLLATE %s", (collation,))
                cursor.close()

    def _with_settings(self, arguments: dict[str, Any]) -> dict[str, Any]:
        tls = self.endpoint.tls
        settings = {name: value for name, value in self.endpoint.settings if name != "collation"}
        return arguments | settings | {"tls_mode": tls.mode, "ssl": _context(tls)}


def _context(tls: Tls) -> ssl.SSLContext:
    """Made for each connection, so that renewed certificates take effect."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = tls.mode == TlsMode.VERIFY_IDENTITY
    try:
        if tls.mode < TlsMode.VERIFY_CA:
            context.verify_mode = ssl.CERT_NONE
        elif tls.ca or tls.capath:
            context.load_verify_locations(tls.ca, tls.capath)
        else:
            context.load_default_certs()
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key, tls.key_password or "")
        if tls.cipher:
            context.set_ciphers(tls.cipher)
    except OSError as error:
        named = ", ".join(filter(None, (tls.ca, tls.capath, tls.cert, tls.key, tls.cipher)))
        raise pymysql.OperationalError(
            CR.CR_SSL_CONNECTION_ERROR, f"TLS cannot be set up with {named}: {error}"
        ) from None
    return context
