"""Finds the transport class for a DSN's scheme."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from bridge.errors import ConfigError
from bridge.extras import needing_extras
from bridge.text import suggest
from bridge.transports.base import Transport, TransportContext
from bridge.transports.dsn import Dsn

ENTRY_POINTS = "messenger_bridge.transports"

_SQL = "bridge.transports.sql.transport:SqlTransport"
_BUILT_IN = {
    "amqp": "bridge.transports.amqp.transport:AmqpTransport",
    "amqps": "bridge.transports.amqp.transport:AmqpTransport",
    "beanstalkd": "bridge.transports.beanstalkd.transport:BeanstalkdTransport",
    "doctrine": _SQL,
    "filesystem": "bridge.transports.filesystem.transport:FilesystemTransport",
    "in-memory": "bridge.transports.in_memory:InMemoryTransport",
    "mariadb": _SQL,
    "mongodb": "bridge.transports.mongodb.transport:MongoTransport",
    "mysql": _SQL,
    "postgres": _SQL,
    "postgresql": _SQL,
    "redis": "bridge.transports.redis.transport:RedisTransport",
    "rediss": "bridge.transports.redis.transport:RedisTransport",
    "sqlite": _SQL,
    "sync": "bridge.transports.in_memory:SyncTransport",
}


def create_transport(text: str, options: Mapping[str, Any], context: TransportContext) -> Transport:
    try:
        with needing_extras("This DSN"):
            dsn = Dsn.parse(text)
            transport: Transport = _class_for(dsn.scheme)(dsn, options, context)
    except ConfigError as error:
        raise ConfigError(error.problem, path=error.path or ("dsn",)) from None
    return transport


def _class_for(scheme: str) -> Any:
    # `postgresql+asyncpg` and the like are how an application's own DATABASE_URL often starts.
    if built_in := _BUILT_IN.get(scheme.partition("+")[0]):
        return resolve_name(built_in)
    from importlib.metadata import entry_points

    plugins = entry_points(group=ENTRY_POINTS)
    if scheme not in plugins.names:
        known = {*_BUILT_IN, *plugins.names}
        raise ConfigError(f"No transport has the scheme '{scheme}://'. {suggest(scheme, known)}")
    return plugins[scheme].load()
