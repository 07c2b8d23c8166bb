"""The `options:` of every built-in transport, with Symfony's names.

They stand together, away from the drivers, because each transport ignores the options of the
others. That is what lets one YAML file serve every broker.
"""

from bridge.transports.options.amqp import AmqpOptions, DelayOptions
from bridge.transports.options.beanstalkd import BeanstalkdOptions
from bridge.transports.options.common import (
    MAX_ROUTING_KEY_BYTES,
    ExchangeOptions,
    Options,
    QueueOptions,
    split_query,
)
from bridge.transports.options.mongodb import MongoOptions
from bridge.transports.options.redis import RedisOptions
from bridge.transports.options.sql import SqlOptions

BUILT_IN = (AmqpOptions, RedisOptions, SqlOptions, MongoOptions, BeanstalkdOptions)

__all__ = [
    "BUILT_IN",
    "MAX_ROUTING_KEY_BYTES",
    "AmqpOptions",
    "BeanstalkdOptions",
    "DelayOptions",
    "ExchangeOptions",
    "MongoOptions",
    "Options",
    "QueueOptions",
    "RedisOptions",
    "SqlOptions",
    "split_query",
]
