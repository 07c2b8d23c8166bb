"""Gives aiomysql the timeouts and the rules for TLS that our other MySQL connections have."""

import asyncio
import socket
from contextlib import suppress
from typing import Any

import aiomysql
from pymysql.constants import CR

from bridge.transports.sql.connectors.mysql import agree_on_tls
from bridge.transports.sql.endpoint import TlsMode


class _Connection(aiomysql.Connection):  # type: ignore[misc]
    _writer: Any

    def __init__(
        self,
        tls_mode: TlsMode,
        read_timeout: float | None = None,
        write_timeout: float | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(**arguments)
        self._tls_mode = tls_mode
        self._read_timeout = read_timeout
        self._write_timeout = write_timeout

    def sever(self) -> None:
        """`close` leaves the socket open until the loop's next turn."""
        writer, self._writer = self._writer, None
        if writer and (raw := writer.get_extra_info("socket")):
            with suppress(OSError):
                raw.shutdown(socket.SHUT_RDWR)
            with suppress(RuntimeError):  # The loop is closed.
                writer.transport.abort()

    async def _request_authentication(self) -> None:
        if not agree_on_tls(self, self._tls_mode):
            self._ssl_context = None
        await super()._request_authentication()

    async def _execute_command(self, command: int, sql: str | bytes) -> None:
        await super()._execute_command(command, sql)
        if self._write_timeout:
            await self._within(self._write_timeout, self._writer.drain())

    async def _read_bytes(self, num_bytes: int) -> Any:
        if self._read_timeout:
            return await self._within(self._read_timeout, super()._read_bytes(num_bytes))
        return await super()._read_bytes(num_bytes)

    async def _within(self, seconds: float, step: Any) -> Any:
        try:
            async with asyncio.timeout(seconds):
                return await step
        except OSError as error:
            self.close()
            raise aiomysql.OperationalError(
                CR.CR_SERVER_LOST, f"Lost connection to MySQL server during query ({error!r})"
            ) from None


async def connect(**arguments: Any) -> Any:
    connection = _Connection(**arguments)
    await connection._connect()
    return connection
