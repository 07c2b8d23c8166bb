from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from bridge.transports.base import Transport


@dataclass(frozen=True)
class Broker:
    """A broker to run the contract on."""

    dsn: str
    #: Stops and starts it, keeping its data. `RestartContract` needs it.
    restart: Callable[[], None] | None = None
    #: Added to the options of every transport, and of every queue.
    options: Mapping[str, Any] = field(default_factory=dict)
    queue_options: Mapping[str, Any] = field(default_factory=dict)
    #: Deletes a transport's "queue", "exchange" or "binding" behind its back, as an operator
    #: would. `DeletionContract` needs it.
    delete: Callable[[Transport, str], None] | None = None
