"""Sending to, counting and listing queues in a collection."""

import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pymongo
from bson import ObjectId
from pymongo.errors import (
    AutoReconnect,
    BulkWriteError,
    DocumentTooLarge,
    OperationFailure,
    PyMongoError,
)

from bridge.errors import MessageRejected, TransportError, TransportMisconfigured
from bridge.routing.topics import Binding
from bridge.transports.base import Counts, Delivery, Packet, Receiver, State, TransportContext
from bridge.transports.drivers import Translating
from bridge.transports.dsn import Dsn
from bridge.transports.mongodb.clock import ServerClock
from bridge.transports.mongodb.connecting import Connection, driver_url, server_of
from bridge.transports.mongodb.receiver import (
    INDEX,
    ORDER,
    MongoReceiver,
    in_nobodys_hands,
    read_document,
)
from bridge.transports.options import MongoOptions, split_query
from bridge.transports.storing import ListingTransport, Placement, by_packet
from bridge.transports.topology import Topology
from bridge.transports.wrapping import to_json

Document = dict[str, Any]

_DUPLICATE_KEY = 11000
# Unauthorized, AuthenticationFailed, and what Atlas answers for both.
_NOT_ALLOWED = (13, 18, 8000)
_SIGNS_OF_MISCONFIGURATION = ("CERTIFICATE_VERIFY_FAILED", "correspond to an existing index")
_MAX_BODY = 16 * 1024 * 1024 - 2000
_PAGE = 200


class MongoTransport(ListingTransport):
    """Times are microseconds since 1970, by the server's clock."""

    def __init__(self, dsn: Dsn, options: Mapping[str, Any], context: TransportContext) -> None:
        ours, for_driver = split_query(dsn.query, MongoOptions)
        self._options = MongoOptions.combine(options, ours, block=options)
        database = self._options.database or next(iter(dsn.segments), "messenger")
        address = f"{dsn.scheme}://{server_of(dsn)}/{database}/{self._options.collection_name}"
        super().__init__(address, Topology.of(self._options, "default"))
        self._connection = Connection(driver_url(dsn, for_driver), database)
        self._translating = Translating(address, (PyMongoError, DocumentTooLarge), _classify)
        self.clock = ServerClock(self._connection.client)
        #: The token under which each reserved message was reserved.
        self._reservations: dict[Delivery, str] = {}

    @contextmanager
    def collection(self, suffix: str = "", *, durable: bool = True) -> Iterator[Any]:
        """Gives the block one deadline. Losing a write that is not durable only repeats work."""
        with self._translating, pymongo.timeout(self._options.send_timeout):
            yield self._connection.collection(self._options.collection_name + suffix, durable)

    def send(self, packets: Sequence[Packet]) -> list[Packet]:
        try:
            return super().send(packets)
        except TransportError as error:
            # The driver retries a write on a replica set only, and a connection can die idle.
            if type(error.__cause__) is not AutoReconnect:
                raise
            return super().send(packets)

    def receiver(self, queue: str) -> Receiver:
        return MongoReceiver(self, queue)

    def count(self, queue: str) -> Counts:
        with self.collection() as messages:
            now = self.clock.now()
            total, delayed, held = (
                messages.count_documents({"queue_name": queue, **condition})
                for condition in ({}, {"available_at": {"$gt": now}}, {"lease_end": {"$gt": now}})
            )
        return Counts(max(total - delayed - held, 0), delayed, held)

    def age_of_oldest(self, queue: str) -> float:
        with self.collection() as messages:
            oldest = messages.find_one({"queue_name": queue}, ["available_at"], sort=ORDER)
            return max(self.clock.now() - oldest["available_at"], 0) / 1e6 if oldest else 0.0

    def close(self) -> None:
        self._connection.close()

    def finish_fanouts(self, older_than: float) -> None:
        """Complete what a sender began, and did not live to finish."""
        with self.collection() as messages:
            before = self.clock.now() - round(older_than * 1e6)
            abandoned = messages.find({"queue_name": None, "created_at": {"$lt": before}})
            self._fan_out(messages, list(abandoned.limit(_PAGE)))

    def _create(self) -> None:
        with self.collection() as messages:
            messages.create_index(INDEX)

    def _store(self, placements: Sequence[Placement]) -> None:
        queues_of = by_packet(placements)
        with self.collection() as messages:
            documents = [self._document(packet, queues) for packet, queues in queues_of.items()]
            _insert(messages, documents)
            self._fan_out(messages, [document for document in documents if "copies" in document])

    def _document(self, packet: Packet, queues: list[str]) -> Document:
        """For several queues, one document stands for all: only that is atomic on any server."""
        headers = to_json(packet.headers).decode()
        if len(packet.body) + len(headers) > _MAX_BODY:
            raise MessageRejected("MongoDB stores at most 16 MiB in a document. Send less.")
        now = self.clock.unique_now()
        delay = packet.delay * 1000 + self.clock.uncertainty if packet.delay else 0
        document = {"body": packet.body, "headers": headers, "created_at": now}
        document |= {"_id": ObjectId(), "available_at": now + delay, "queue_name": queues[0]}
        if len(queues) > 1:
            document |= {"queue_name": None, "copies": [[ObjectId(), queue] for queue in queues]}
        return document

    def _fan_out(self, messages: Any, originals: list[Document]) -> None:
        if originals:
            copies = [
                original | {"_id": copy_id, "queue_name": queue}
                for original in originals
                for copy_id, queue in original.pop("copies")
            ]
            _insert(messages, copies)
            messages.delete_many({"_id": {"$in": [original["_id"] for original in originals]}})

    def _bindings_version(self) -> object:
        with self.collection("_bindings") as exchanges:
            return exchanges.find_one({"_id": self.topology.exchange}, ["version"])

    def _read_bindings(self) -> list[Binding]:
        with self.collection("_bindings") as exchanges:
            found = exchanges.find_one({"_id": self.topology.exchange}) or {}
        return [(queue, key) for queue, key in found.get("bindings", ())]

    def _bind(self, bindings: Collection[Binding]) -> None:
        self._change_bindings({"$addToSet": {"bindings": {"$each": sorted(bindings)}}})

    def _unbind(self, bindings: Collection[Binding]) -> None:
        self._change_bindings({"$pullAll": {"bindings": list(bindings)}})

    def _change_bindings(self, change: Document) -> None:
        change |= {"$set": {"version": ObjectId()}}
        with self.collection("_bindings") as exchanges:
            exchanges.update_one({"_id": self.topology.exchange}, change, upsert=True)

    def _list(self, queue: str) -> Iterator[Delivery]:
        with self.collection():
            now = self.clock.unique_now()
        remaining: Document = {
            "queue_name": queue,
            "created_at": {"$lte": now + self.clock.uncertainty},
        }
        while True:
            with self.collection() as messages:
                page = list(messages.find(remaining).sort(ORDER).limit(_PAGE))
            if not page:
                return
            for document in page:
                delivery = read_document(document)
                delivery.state = _state_of(document, now)
                yield delivery
            due_at, last_id = page[-1]["available_at"], page[-1]["_id"]
            remaining["available_at"] = {"$gte": due_at}
            remaining["$or"] = [{"available_at": {"$gt": due_at}}, {"_id": {"$gt": last_id}}]

    def _remove(self, deliveries: Sequence[Delivery]) -> None:
        with self.collection() as messages:
            messages.delete_many(_by_id(deliveries))

    def _reserve(self, deliveries: Sequence[Delivery], seconds: float) -> Sequence[Delivery]:
        token, listed = secrets.token_hex(8), _by_id(deliveries)
        with self.collection() as messages:
            now = self.clock.now()
            until = now + self.clock.uncertainty + round(seconds * 1e6)
            reservation = {"reserved_by": token, "reserved_until": until}
            messages.update_many(listed | in_nobodys_hands(now), {"$set": reservation})
            won = messages.distinct("_id", listed | reservation)
        ours = [delivery for delivery in deliveries if delivery.receipt in won]
        self._reservations |= dict.fromkeys(ours, token)
        return ours

    def _unreserve(self, deliveries: Sequence[Delivery]) -> None:
        tokens = {self._reservations.pop(delivery) for delivery in deliveries}
        ours = _by_id(deliveries) | {"reserved_by": {"$in": list(tokens)}}
        with self.collection(durable=False) as messages:
            messages.update_many(ours, {"$unset": {"reserved_by": 1, "reserved_until": 1}})


def _by_id(deliveries: Sequence[Delivery]) -> Document:
    return {"_id": {"$in": [delivery.receipt for delivery in deliveries]}}


def _insert(messages: Any, documents: list[Document]) -> None:
    """The ids are ours, so doing it again is harmless."""
    try:
        messages.insert_many(documents, ordered=False)
    except BulkWriteError as error:
        codes = {problem["code"] for problem in error.details["writeErrors"]}
        if error.details["writeConcernErrors"] or codes != {_DUPLICATE_KEY}:
            raise


def _state_of(document: Document, now: int) -> State:
    if (document.get("lease_end") or 0) > now:
        return "in progress"
    return "delayed" if document["available_at"] > now else "ready"


def _classify(error: BaseException) -> type[TransportError]:
    if isinstance(error, OperationFailure) and error.code in _NOT_ALLOWED:
        return TransportMisconfigured
    if any(sign in str(error) for sign in _SIGNS_OF_MISCONFIGURATION):
        return TransportMisconfigured
    return MessageRejected if isinstance(error, DocumentTooLarge) else TransportError
