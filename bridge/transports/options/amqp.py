"""RabbitMQ's options."""

from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt

from bridge.transports.options.common import Name, Options
from bridge.transports.options.durations import SecondsOrZero
from bridge.validation import Section


class DelayOptions(Section):
    exchange_name: Name = "delays"
    arguments: dict[str, Any] = Field(default_factory=dict)

    refused: ClassVar = dict.fromkeys(
        ["queue_name_pattern", "daily_delay_queues", "granularity"],
        "one fixed set of queues serves every delay, so remove it",
    )


class AmqpOptions(Options):
    host: str | None = None
    port: int | None = None
    vhost: str | None = None
    login: str | None = None
    user: str | None = None
    password: str | None = None
    sasl_method: Literal["0", "1", "plain", "external", 0, 1] = 0
    heartbeat: SecondsOrZero = 60
    frame_max: int = Field(default=131072, ge=4096)
    channel_max: NonNegativeInt = 256
    connect_timeout: SecondsOrZero = 10
    confirm_timeout: SecondsOrZero = 0
    read_timeout: SecondsOrZero = 0
    write_timeout: SecondsOrZero = 0
    rpc_timeout: SecondsOrZero = 0
    connection_name: str | None = None
    cacert: str | None = None
    cert: str | None = None
    key: str | None = None
    verify: bool = True
    delay: DelayOptions = Field(default_factory=DelayOptions)
    # Connections here always are persistent, and always come back.
    persistent: bool = False
    retry: Any = None

    refused: ClassVar = {"prefetch_count": "prefetch follows the handlers' speed, so remove it"}
