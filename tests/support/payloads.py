"""Writes and reads messages without a broker."""

import json
from dataclasses import make_dataclass

from bridge import Envelope, NamedMessage
from bridge.serializer import MessageCatalog, SymfonySerializer


def serializer(*classes, kind=SymfonySerializer, **options):
    catalog = MessageCatalog()
    for message_class in classes:
        catalog.add(message_class)
    return kind(catalog, **options)


def written(message, **options):
    return json.loads(serializer(**options).encode(Envelope(message))[0])


def read(message_class, fields, name=None, **options):
    """`fields` is data, or the text of JSON."""
    body = fields if isinstance(fields, str) else json.dumps(fields)
    headers = {"type": name or message_class.message_name}
    return serializer(message_class, **options).decode(body.encode(), headers).message


def arrived(message):
    both_ways = serializer(type(message))
    return both_ways.decode(*both_ways.encode(Envelope(message))).message


def holding(annotation):
    """A message class whose one field, `value`, has that annotation."""
    namespace = {"message_name": "test.holding"}
    fields = [("value", annotation)]
    return make_dataclass("Holding", fields, bases=(NamedMessage,), namespace=namespace)
