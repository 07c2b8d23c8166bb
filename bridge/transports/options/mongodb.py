"""MongoDB's options."""

from bridge.transports.options.common import Options


class MongoOptions(Options):
    database: str | None = None
    collection_name: str = "messenger_messages"
