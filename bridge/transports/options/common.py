"""The options that every transport takes."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from bridge.errors import ConfigError
from bridge.validation import ByteSize, Duration, OneOrMany, Section, merge

MAX_ROUTING_KEY_BYTES = 255


def _at_most(limit: int) -> AfterValidator:
    def check(text: str) -> str:
        if len(text.encode()) > limit:
            raise ValueError(f"it may have at most {limit} bytes")
        return text

    return AfterValidator(check)


def only(allowed: object, reason: str) -> AfterValidator:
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
Durable = Annotated[int, only(2, "only 2 (durable) keeps messages through a restart")]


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
    unrouted_limit: PositiveInt | None = None
    auto_setup: bool = True
    #: Off, Redis may evict messages, and a send waits for no replica. Others stay durable.
    durable: bool = True
    lease: Duration = 30
    send_timeout: Duration = 30
    poll_interval: Duration = 0.05
    max_message_bytes: ByteSize = 16 * 1024 * 1024

    @classmethod
    def combine(cls, *layers: Mapping[str, Any], block: Mapping[str, Any]) -> Self:
        """Read the layers, of which later ones win. `block` is the one from the YAML file."""
        merged: dict[str, Any] = {}
        for layer in layers:
            merged = merge(merged, cls._ours(layer) if layer is block else layer)
        return cls.parse(merged, path=("options",))

    @classmethod
    def _ours(cls, block: Mapping[str, Any]) -> dict[str, Any]:
        # The brokers' models inherit from this one, so they cannot be imported at the top.
        from bridge.transports.options import BUILT_IN

        foreign = {key for model in BUILT_IN for key in (*model.model_fields, *model.refused)}
        foreign -= {*cls.model_fields, *cls.refused}
        if "keep_handled" in foreign and block.get("keep_handled"):
            raise ConfigError(
                "'keep_handled' needs an SQL transport. Remove it, or change the DSN.",
                path=("options", "keep_handled"),
            )
        return {key: value for key, value in block.items() if key not in foreign}


def split_query(
    query: Mapping[str, Any], model: type[Options]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Separate our options from the rest of a DSN's query, which is the driver's to judge."""
    ours = {key: value for key, value in query.items() if key in model.model_fields}
    return ours, {key: value for key, value in query.items() if key not in ours}
