"""Brokers behind one interface. A driver is imported only when a DSN asks for it."""

from bridge.transports.base import (
    Counts,
    Delivery,
    Listing,
    Packet,
    Receiver,
    Transport,
    TransportContext,
)
from bridge.transports.dsn import Dsn
from bridge.transports.options import Options
from bridge.transports.storing import ListingTransport, PollingReceiver, StoringTransport
from bridge.transports.topology import Topology

__all__ = [
    "Counts",
    "Delivery",
    "Dsn",
    "Listing",
    "ListingTransport",
    "Options",
    "Packet",
    "PollingReceiver",
    "Receiver",
    "StoringTransport",
    "Topology",
    "Transport",
    "TransportContext",
]
