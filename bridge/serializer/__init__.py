"""Turns envelopes into bytes and headers, and back."""

from bridge.serializer.catalog import MessageCatalog
from bridge.serializer.formats import (
    BridgeSerializer,
    BusStampEnvelopeSerializer,
    Serializer,
    SymfonySerializer,
)

__all__ = [
    "BridgeSerializer",
    "BusStampEnvelopeSerializer",
    "MessageCatalog",
    "Serializer",
    "SymfonySerializer",
]
