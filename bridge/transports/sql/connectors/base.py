"""What the pool needs from a database's drivers."""

from abc import ABC, abstractmethod
from contextvars import ContextVar
from typing import Any

from sqlalchemy import Engine
from sqlalchemy.pool import ConnectionPoolEntry

from bridge.transports.sql.endpoint import Endpoint

#: Seconds to wait for each answer. Transports with different timeouts share connections.
statement_timeout: ContextVar[float] = ContextVar("statement_timeout", default=30)


class Connector(ABC):
    """The `connect` methods take SQLAlchemy's driver module, and the arguments that it chose."""

    #: A child may open connections of its own, whatever its parent had open.
    survives_fork = True

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    @abstractmethod
    def connect(self, driver: Any, arguments: dict[str, Any]) -> Any:
        """For handlers, whose statements may take as long as they like."""

    @abstractmethod
    def connect_with_deadlines(self, driver: Any, arguments: dict[str, Any]) -> Any:
        """A connection that waits for no answer longer than `statement_timeout`."""

    def connect_async(self, driver: Any, arguments: dict[str, Any]) -> Any:
        return self.connect(driver, arguments)

    def connect_to_listen(self) -> Any:
        """A connection for LISTEN, which only PostgreSQL has."""
        raise NotImplementedError

    def sever(self, connection: Any) -> None:
        """End an idle async connection without the help of its event loop."""
        raise NotImplementedError

    def prepare(self, engine: Engine) -> None:  # noqa: B027
        """Add whatever listeners a new engine needs."""

    def is_current(self, entry: ConnectionPoolEntry) -> bool:
        """Whether an idle connection still leads to the database that the DSN names."""
        return True


def at_most_the_timeout(configured: float | str | None) -> float:
    """The DSN's own limit holds where it is the shorter one. As in libpq, 0 is no limit."""
    timeout = statement_timeout.get()
    return min(float(configured or 0) or timeout, timeout)
