"""Every key of messenger.yaml."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from bridge.serializer.formats import SYMFONY_FORMAT
from bridge.validation import ByteSize, Duration, Milliseconds, OneOrMany, Section
from bridge.worker.retry import MultiplierRetryStrategy

_USUAL = MultiplierRetryStrategy()


def _empty(kind: Any) -> Any:
    return Field(default_factory=kind)


class ServiceConfig(Section):
    class_: Any = Field(default=None, alias="class")
    factory: Any = None
    alias: str | None = None
    arguments: Any = None
    tags: list[Any] = _empty(list)
    shared: bool = True
    # Every service here is public, lazy, autowired and autoconfigured.
    public: bool = True
    lazy: bool = True
    autowire: Literal[True] = True
    autoconfigure: Literal[True] = True

    refused: ClassVar = {
        "calls": "do that work in a `factory`",
        "resource": "list the package under `subscribers:`",
    }

    @classmethod
    def expand(cls, short_form: Any) -> Any:
        if isinstance(short_form, str) and short_form.startswith("@"):
            return {"alias": short_form}
        if isinstance(short_form, str | type):
            return {"class": short_form}
        return {"factory": lambda: short_form, "class": type(short_form)}


class DefaultMiddlewareConfig(Section):
    enabled: bool = True
    allow_no_handlers: bool = False
    allow_no_senders: bool = True

    @classmethod
    def expand(cls, short_form: Any) -> Any:
        if short_form == "allow_no_handlers":
            return {"allow_no_handlers": True}
        if not isinstance(short_form, bool):
            raise ValueError("write true, false or allow_no_handlers")
        return {"enabled": short_form}


class BusConfig(Section):
    default_middleware: DefaultMiddlewareConfig = _empty(DefaultMiddlewareConfig)
    middleware: OneOrMany[Any] = _empty(list)


class RetryConfig(Section):
    max_retries: NonNegativeInt = _USUAL.max_retries
    delay: Milliseconds = _USUAL.delay
    multiplier: float = Field(default=_USUAL.multiplier, ge=1)
    max_delay: Milliseconds = _USUAL.max_delay
    jitter: float = Field(default=_USUAL.jitter, ge=0, le=1)
    service: Any = None

    @classmethod
    def expand(cls, short_form: Any) -> Any:
        return {"service": short_form}


class RateConfig(Section):
    limit: PositiveInt
    interval: Duration = 1
    # Either way the window slides, which never lets more through than a fixed one.
    policy: Literal["fixed_window", "sliding_window"] = "sliding_window"


class InboxConfig(Section):
    enabled: bool = True
    keep: Duration = 30 * 86400

    @classmethod
    def expand(cls, short_form: Any) -> Any:
        return {"enabled": short_form}


class TransportConfig(Section):
    dsn: str
    options: dict[str, Any] = _empty(dict)
    serializer: Any = None
    bus: str | None = None
    retry_strategy: RetryConfig = _empty(RetryConfig)
    failure_transport: str | None = None
    rate_limiter: Any = None
    unknown_messages: Literal["park", "ignore"] = "park"
    unrouted: Literal["keep", "drop", "raise"] | None = None
    unrouted_limit: PositiveInt | None = None
    durable: bool | None = None
    peer: Literal["symfony"] | None = None
    outbox: str | None = None
    require_transaction: bool = False
    inbox: InboxConfig = Field(default_factory=lambda: InboxConfig(enabled=False))

    refused: ClassVar = dict.fromkeys(
        ["exchange", "queues", "queue_name", "auto_setup", "lease", "max_message_bytes"],
        "it is an option of the transport, so indent it under 'options:'",
    )


class RouteConfig(Section):
    senders: OneOrMany[str]
    only_unhandled: bool = False

    @classmethod
    def expand(cls, short_form: Any) -> Any:
        return {"senders": short_form}


class SerializerContext(Section):
    field_names: Literal["camel_case", "as_declared"] = "camel_case"


class JsonSerializerConfig(Section):
    format: Literal["json"] = "json"
    context: SerializerContext = _empty(SerializerContext)


class SerializerConfig(Section):
    default_serializer: str = SYMFONY_FORMAT
    symfony_serializer: JsonSerializerConfig = _empty(JsonSerializerConfig)


class ConsumerConfig(Section):
    transports: OneOrMany[str] = Field(min_length=1)
    processes: PositiveInt = 1
    max_messages: NonNegativeInt = 0
    cron_run: bool = True
    concurrency: PositiveInt = 1
    queues: OneOrMany[str] = _empty(list)
    time_limit: Duration | None = None
    memory_limit: ByteSize | None = None
    handler_timeout: Duration | None = None


class MessengerConfig(Section):
    enabled: Literal[True] = True
    routing_key_prefix: str = ""
    subscribers: OneOrMany[Any] = _empty(list)
    listeners: OneOrMany[Any] = _empty(list)
    connections: dict[str, str] = _empty(dict)
    default_bus: str | None = None
    buses: dict[str, BusConfig] = _empty(dict)
    transports: dict[str, TransportConfig] = _empty(dict)
    routing: dict[Any, RouteConfig] = _empty(dict)
    serializer: SerializerConfig = _empty(SerializerConfig)
    failure_transport: str | None = None
    consumers: dict[str, ConsumerConfig] = _empty(dict)
    publish: dict[str, Any] | None = Field(default=None, repr=False)
    importers: dict[str, Any] = _empty(dict)
    tracing: bool = False
    runtime_dir: str = "var/messenger"

    refused: ClassVar = {
        "reset_on_message": "services are never reset, so remove it",
        "stop_worker_on_signals": "TERM, INT and QUIT always stop a worker, so remove it",
    }


class Config(Section):
    parameters: Mapping[str, Any] = Field(default_factory=dict, repr=False)
    services: dict[str, ServiceConfig] = Field(default_factory=dict, repr=False)
    messenger: MessengerConfig = _empty(MessengerConfig)
    rate_limiter: dict[str, RateConfig] = _empty(dict)

    read_elsewhere: ClassVar = ("framework", "imports")
