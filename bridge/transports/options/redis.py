"""Redis's options."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, NonNegativeInt

from bridge.transports.options.common import Name, Options, only
from bridge.transports.options.durations import SecondsOrZero
from bridge.validation import Duration, Milliseconds, OneOrMany, Section


class RedisTlsOptions(Section):
    cafile: str | None = None
    local_cert: str | None = None
    local_pk: str | None = None
    verify_peer: bool = True
    verify_peer_name: bool = True

    refused: ClassVar = {"allow_self_signed": "name the server's certificate as `cafile`"}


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
    timeout: SecondsOrZero = 0
    read_timeout: SecondsOrZero = 0
    stream_max_entries: Annotated[int, only(0, "trimming would delete unread messages")] = 0
    # These change nothing here: we connect lazily, claim often, and park what PHP would reject.
    lazy: bool = True
    claim_interval: Milliseconds = 60000
    delete_after_reject: bool = True
    persistent_id: str | None = None
    retry_interval: Milliseconds = 0

    refused: ClassVar = {"cluster": "fan-out is atomic on one server only, so use Sentinel"}
