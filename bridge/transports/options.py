"""The `options:` of every built-in transport, with Symfony's names.

They stand together, away from the drivers, because each transport ignores the options of the
others. That is what lets one YAML file serve every broker.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, NonNegativeInt

from bridge.errors import ConfigError
from bridge.validation import Duration, OneOrMany, Section, merge

MAX_ROUTING_KEY_BYTES = 255


def _at_most(limit: int) -> AfterValidator:
    def check(text: str) -> str:
        if len(text.encode()) > limit:
            raise ValueError(f"it may have at most {limit} bytes")
        return text

    return AfterValidator(check)


def _only(allowed: object, reason: str) -> AfterValidator:
    def check(value: object) -> object:
        if value != allowed:
            raise ValueError(reason)
        return value

    return AfterValidator(check)


def _names_as_blocks(queues: object) -> object:
    if queues is False:
        return {}
    return dict.fromkeys(map(str, queues)) if isinstance(queues, list) else queues


# Symfony's column holds 190 characters, and our own queues add a suffix.
Name = Annotated[str, Field(min_length=1), _at_most(180)]
Key = Annotated[str, _at_most(MAX_ROUTING_KEY_BYTES)]
Durable = Annotated[int, _only(2, "only 2 (durable) keeps messages through a restart")]


class ExchangeOptions(Section):
    name: Annotated[str, _at_most(180)] | None = None
    type: Literal["fanout", "direct", "topic", "headers"] = "fanout"
    default_publish_routing_key: Key | None = None
    flags: Durable = 2
    arguments: dict[str, Any] = Field(default_factory=dict)


class QueueOptions(Section):
    binding_keys: OneOrMany[Key] = Field(default_factory=list)
    binding_arguments: dict[str, Any] = Field(default_factory=dict)
    flags: Durable = 2
    arguments: dict[str, Any] = Field(default_factory=dict)


class Options(Section):
    """What every transport takes."""

    exchange: ExchangeOptions | None = None
    queues: Annotated[dict[Name, QueueOptions], BeforeValidator(_names_as_blocks)] | None = None
    queue_name: Name | None = None
    unrouted: Literal["keep", "drop", "raise"] | None = None
    auto_setup: bool = True
    lease: Duration = 30
    send_timeout: Duration = 30
    poll_interval: Duration = 0.05
    max_message_bytes: int = Field(default=16 * 1024 * 1024, gt=0)

    @classmethod
    def combine(cls, *layers: Mapping[str, Any], block: Mapping[str, Any]) -> Self:
        """Read the layers, of which later ones win. `block` is the one from the YAML file."""
        merged: dict[str, Any] = {}
        for layer in layers:
            merged = merge(merged, cls._ours(layer) if layer is block else layer)
        return cls.parse(merged, path=("options",))

    @classmethod
    def _ours(cls, block: Mapping[str, Any]) -> dict[str, Any]:
        foreign = {key for model in BUILT_IN for key in (*model.model_fields, *model.refused)}
        foreign -= {*cls.model_fields, *cls.refused}
        if "keep_handled" in foreign and block.get("keep_handled"):
            raise ConfigError(
                "'keep_handled' needs an SQL transport. Remove it, or change the DSN.",
                path=("options", "keep_handled"),
            )
        return {key: value for key, value in block.items() if key not in foreign}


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
    heartbeat: NonNegativeInt = 60
    frame_max: int = Field(default=131072, ge=4096)
    channel_max: NonNegativeInt = 256
    connect_timeout: NonNegativeFloat = 10
    confirm_timeout: NonNegativeFloat = 0
    read_timeout: NonNegativeFloat = 0
    write_timeout: NonNegativeFloat = 0
    rpc_timeout: NonNegativeFloat = 0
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


class RedisTlsOptions(Section):
    cafile: str | None = None
    local_cert: str | None = None
    local_pk: str | None = None
    verify_peer: bool = True
    verify_peer_name: bool = True


class RedisOptions(Options):
    host: Any = None
    port: int | None = None
    auth: OneOrMany[str] = Field(default_factory=list, max_length=2)
    dbindex: NonNegativeInt = 0
    stream: Name | None = None
    group: Name = "symfony"
    consumer: str = "consumer"
    delete_after_ack: bool = True
    redeliver_timeout: Duration = 3600
    serializer: int = Field(default=1, ge=0, le=1)
    sentinel_master: str | None = None
    redis_sentinel: str | None = None
    sentinel_auth: str | None = None
    tls: bool = False
    ssl: RedisTlsOptions = Field(default_factory=RedisTlsOptions)
    timeout: NonNegativeFloat = 0
    read_timeout: NonNegativeFloat = 0
    stream_max_entries: Annotated[int, _only(0, "trimming would delete unread messages")] = 0
    # These change nothing here: we connect lazily, claim often, and park what PHP would reject.
    lazy: bool = True
    claim_interval: NonNegativeFloat = 60000
    delete_after_reject: bool = True
    persistent_id: str | None = None
    retry_interval: NonNegativeFloat = 0

    refused: ClassVar = {"cluster": "fan-out is atomic on one server only, so use Sentinel"}


class SqlOptions(Options):
    table_name: str = Field(default="messenger_messages", pattern=r"^(\w+\.)?\w{1,48}$")
    redeliver_timeout: Duration = 3600
    keep_handled: Duration | None = None
    use_notify: bool = True
    # These change nothing here: an idle worker both listens and polls.
    check_delayed_interval: NonNegativeFloat = 60000
    get_notify_timeout: NonNegativeFloat = 0


class MongoOptions(Options):
    database: str | None = None
    collection_name: str = "messenger_messages"


class BeanstalkdOptions(Options):
    tube_name: Name | None = None
    ttr: int | None = Field(default=None, ge=2)
    # These change nothing here: the worker picks its own waits, and parks what PHP would bury.
    timeout: NonNegativeFloat = 0
    bury_on_reject: bool = False


BUILT_IN = (AmqpOptions, RedisOptions, SqlOptions, MongoOptions, BeanstalkdOptions)


def split_query(
    query: Mapping[str, Any], model: type[Options]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Separate our options from the rest of a DSN's query, which is the driver's to judge."""
    ours = {key: value for key, value in query.items() if key in model.model_fields}
    return ours, {key: value for key, value in query.items() if key not in ours}
