"""The exchange, queues and bindings that a transport's options ask for, on any broker."""

from collections.abc import Mapping
from dataclasses import dataclass

from bridge.errors import ConfigError
from bridge.transports.options import ExchangeOptions, Options, QueueOptions


@dataclass(frozen=True)
class Topology:
    options: Options
    #: Without an exchange, a message goes to each of our own queues.
    exchange: str | None
    exchange_options: ExchangeOptions
    queues: Mapping[str, QueueOptions]

    @classmethod
    def of(
        cls, options: Options, default_queue: str, default_exchange: str | None = None
    ) -> "Topology":
        """`default_exchange` is for brokers on which every message passes through one."""
        declared = options.exchange or ExchangeOptions()
        exchange = declared.name
        if exchange is None:
            exchange = default_exchange or ("messages" if declared.type != "fanout" else None)
        queues = options.queues
        if queues is None and (declared.type == "fanout" or not exchange or options.queue_name):
            queues = {options.queue_name or default_queue: QueueOptions()}
        if not exchange and not queues:
            raise ConfigError(
                "The transport has neither queues nor an exchange, so nothing can be sent to it.",
                path=("options", "queues"),
            )
        return cls(options, exchange or None, declared, queues or {})

    @property
    def exchange_type(self) -> str:
        return self.exchange_options.type

    @property
    def is_selective(self) -> bool:
        """Whether the exchange chooses among its queues, and so may choose none."""
        return bool(self.exchange) and self.exchange_type != "fanout"

    @property
    def bindings(self) -> frozenset[tuple[str, str]]:
        """The (queue, key) pairs to declare."""
        return frozenset(
            (name, key)
            for name, queue in self.queues.items()
            for key in queue.binding_keys or [""]
            if self.exchange
        )

    @property
    def unrouted_policy(self) -> str:
        return self.options.unrouted or ("raise" if self.queues else "keep")

    @property
    def unrouted_queue(self) -> str:
        return f"{self.exchange}.unrouted"


def error_queue(queue: str) -> str:
    return f"{queue}.error"


def handled_queue(queue: str) -> str:
    """Where `keep_handled` keeps messages."""
    return f"{queue}.handled"
