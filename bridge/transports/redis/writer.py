"""What every send needs, on connections of our own: redis-py's pool costs more than the trip."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, TypeVar

import hiredis
from redis import Redis, RedisError, ResponseError, SSLConnection

from bridge.transports.drivers import Pool, Translating
from bridge.transports.fork_gate import between_forks
from bridge.transports.options import RedisOptions
from bridge.transports.redis.refusals import is_refusal
from bridge.transports.redis.safety import Condition, after_inspection, judge

Command = tuple[Any, ...]
Result = TypeVar("Result")

#: Seconds for which a connection trusts what it has learnt of its server.
_TRUSTED_FOR = 0.05
_WORKERS_CHECK_INTERVAL = 1
# A short wait that is repeated stays within any read timeout.
_AWAIT_REPLICA = ("WAIT", 1, 250)

_after_inspection = cache(after_inspection)


class ReplicaMissing(RedisError):
    """An outage. A new connection may lead to a new primary, so the pool tries one."""


class Line:
    """One connection with the client's settings, and what it knows of the server at its end."""

    def __init__(self, client: Redis) -> None:
        pool: Any = client.connection_pool
        self._connection = pool.connection_class(**pool.connection_kwargs)
        with between_forks() if isinstance(self._connection, SSLConnection) else nullcontext():
            self._connection.connect()  # Only this way of connecting asks the sentinels.
        self.inspect_at = 0.0
        #: None until the first write has shown it.
        self.has_replica: bool | None = None

    def call(self, *commands: Command) -> list[Any]:
        """One round trip, and a reply for each command."""
        self._connection.send_packed_command([b"".join(map(hiredis.pack_command, commands))])
        return [self._connection.read_response() for _ in commands]

    def close(self) -> None:
        self._connection.disconnect()


class Writer:
    def __init__(
        self,
        client: Redis,
        address: str,
        options: RedisOptions,
        translating: Translating,
        marker: str,
        reported: set[Condition],
    ) -> None:
        self._client = client
        self._address = address
        self._options = options
        self._translating = translating
        self._marker = marker
        self._reported = reported
        self._lines: Pool[Line] = Pool()
        self._check_at = 0.0

    def call(self, *commands: Command) -> list[Any]:
        """For reads, and for writes that a failover may lose."""
        return self._use(lambda line, _: line.call(*commands))

    def write(self, script: str, keys: Sequence[str], arguments: Sequence[object]) -> None:
        """Run a script on a fit server, and return once a replica has it too, if there is any."""
        self._use(lambda line, deadline: self._write(line, script, keys, arguments, deadline))

    def check_server(self) -> None:
        """Raise `TransportMisconfigured` if it is unfit. It is asked at most once a second."""
        if time.monotonic() >= self._check_at:
            [reply] = self.call(self._inspected("", (), ()))
            judge(self._address, reply, self._reported)
            self._check_at = time.monotonic() + _WORKERS_CHECK_INTERVAL

    def close(self) -> None:
        self._lines.close()

    def _use(self, work: Callable[[Line, float], Result]) -> Result:
        deadline = time.monotonic() + self._options.send_timeout
        with self._translating:
            return self._lines.use(
                lambda line: work(line, deadline), lambda: Line(self._client), deadline
            )

    def _inspected(self, script: str, keys: Sequence[str], arguments: Sequence[object]) -> Command:
        keys, arguments = [*keys, self._marker], [*arguments, int(self._options.durable)]
        return ("EVAL", _after_inspection(script), len(keys), *keys, *arguments)

    def _write(
        self,
        line: Line,
        script: str,
        keys: Sequence[str],
        arguments: Sequence[object],
        deadline: float,
    ) -> None:
        inspects = time.monotonic() >= line.inspect_at
        if inspects:
            command = self._inspected(script, keys, arguments)
        else:
            command = ("EVAL", script, len(keys), *keys, *arguments)
        if line.has_replica:
            reply, copies = line.call(command, _AWAIT_REPLICA)
        else:
            [reply], copies = line.call(command), 0
        if inspects:
            self._learn(line, reply)
        while line.has_replica and not copies:
            if time.monotonic() >= deadline:
                raise ReplicaMissing("no replica has confirmed the write within send_timeout")
            reply, copies = line.call(self._inspected("", (), ()), _AWAIT_REPLICA)
            if not copies:
                self._learn(line, reply)

    def _learn(self, line: Line, inspection: list[bytes]) -> None:
        condition = judge(self._address, inspection, self._reported)
        if condition is Condition.CUT_OFF:
            raise ReplicaMissing(
                "the primary has lost its last replica, so a failover would lose what it takes "
                f"now. Bring a replica back. If it is gone for good, run `DEL {self._marker}`."
            )
        if condition is not Condition.UNKNOWN:
            line.has_replica = condition is Condition.REPLICATED
        elif line.has_replica is None:
            line.has_replica = _does_a_replica_answer(line)
        line.inspect_at = time.monotonic() + _TRUSTED_FOR


def _does_a_replica_answer(line: Line) -> bool:
    """The only way to find one on a server that forbids INFO."""
    try:
        return bool(line.call(_AWAIT_REPLICA)[0])
    except ResponseError as error:
        if not is_refusal(error):
            raise
        return False
