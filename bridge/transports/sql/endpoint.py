"""A database and the settings for connecting to it. Equal endpoints share a pool."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from math import ceil
from typing import Any

from sqlalchemy import URL

from bridge.transports.sql.dialects import Dialect


class Use(Enum):
    """Each has its own share of the pool, so that none can starve another or deadlock with it."""

    #: Claims, acknowledgements, renewals, and the transports' other short statements.
    QUEUES = auto()
    SENDS = auto()
    #: Publishers, importers and the upkeep of the inbox.
    FEATURES = auto()
    SYNC_HANDLERS = auto()
    ASYNC_HANDLERS = auto()


_OWN_SHARES = {Use.QUEUES: 4, Use.SENDS: 8, Use.FEATURES: 8}
_SHARES = _OWN_SHARES | {Use.SYNC_HANDLERS: 30, Use.ASYNC_HANDLERS: 30}
_FOR_LISTENING = 1
FEWEST_CONNECTIONS = len(_SHARES)
USUAL_CONNECTIONS = sum(_SHARES.values()) + _FOR_LISTENING


class TlsMode(IntEnum):
    """MySQL's modes, from the weakest to the strictest."""

    DISABLED = auto()
    PREFERRED = auto()
    REQUIRED = auto()
    VERIFY_CA = auto()
    VERIFY_IDENTITY = auto()


@dataclass(frozen=True)
class Tls:
    mode: TlsMode = TlsMode.PREFERRED
    ca: str | None = None
    capath: str | None = None
    cert: str | None = None
    key: str | None = None
    key_password: str | None = field(default=None, repr=False)
    cipher: str | None = None


@dataclass(frozen=True, repr=False)
class Endpoint:
    dialect: Dialect
    #: For PostgreSQL it holds every setting, as libpq spells it.
    url: URL
    #: Where it is, without credentials.
    address: str = field(compare=False)
    #: For MySQL, whose drivers cannot take these from a URL alike.
    tls: Tls = Tls()
    settings: tuple[tuple[str, Any], ...] = ()
    #: A pooler lends us a session for one transaction at a time, so LISTEN would hear nothing.
    is_behind_pooler: bool = False
    connection_limit: int = USUAL_CONNECTIONS
    #: The longest wait for a free connection, in seconds.
    pool_timeout: float | None = None
    handler_isolation: str | None = None

    @property
    def may_listen(self) -> bool:
        return not self.is_behind_pooler and self.connection_limit > FEWEST_CONNECTIONS

    @property
    def limits(self) -> dict[Use, int]:
        """The shares, scaled to `connection_limit`. Handlers get what the others leave."""
        available = max(self.connection_limit - _FOR_LISTENING, FEWEST_CONNECTIONS)
        limits = {
            use: ceil(share * available / sum(_SHARES.values()))
            for use, share in _OWN_SHARES.items()
        }
        left = available - sum(limits.values())
        return limits | {Use.SYNC_HANDLERS: ceil(left / 2), Use.ASYNC_HANDLERS: left // 2}
