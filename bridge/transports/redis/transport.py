"""Sending to, counting and listing Redis streams."""

import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from redis import RedisError

from bridge.errors import ConfigError, TransportError, TransportMisconfigured
from bridge.routing.topics import Binding
from bridge.transports.base import Counts, Delivery, Receiver, TransportContext
from bridge.transports.drivers import Translating
from bridge.transports.dsn import Dsn
from bridge.transports.options import RedisOptions
from bridge.transports.redis import scripts
from bridge.transports.redis.bindings import BindingSet
from bridge.transports.redis.connecting import connect, leave_if_demoted
from bridge.transports.redis.layout import as_php_string, keys_of, lease_of, position, read_entry
from bridge.transports.redis.receiver import RedisReceiver
from bridge.transports.redis.refusals import is_refusal
from bridge.transports.redis.urls import database_in_path, is_socket_file, options_in
from bridge.transports.redis.writer import Writer
from bridge.transports.storing import ListingTransport, Placement
from bridge.transports.topology import Topology
from bridge.transports.wrapping import unwrap, wrap

_PAGE = 200


class RedisTransport(ListingTransport):
    def __init__(self, dsn: Dsn, options: Mapping[str, Any], context: TransportContext) -> None:
        from_path = _names_in_path(dsn, context.peer_is_symfony)
        self.options = RedisOptions.combine(options, options_in(dsn), from_path, block=options)
        self._database_in_path = database_in_path(dsn)
        client, address = connect(
            dsn, self.options, context.root, peer_is_symfony=context.peer_is_symfony
        )
        super().__init__(address, Topology.of(self.options, self.options.stream or "messages"))
        self.client: Any = client
        # Entries are read as the server sends them, which is the same in every redis-py.
        for command in ("XREADGROUP", "XRANGE", "XREVRANGE", "XPENDING", "XINFO GROUPS"):
            client.set_response_callback(command, lambda reply, **_: reply)
        self.translating = Translating(address, (RedisError, OSError), self._classify)
        self.foreign_lease_ms = round(self.options.redeliver_timeout * 1000)
        marker = f"{self.topology.exchange or min(self.topology.queues)}__replicated"
        reported = context.shared.setdefault(("reported", address), set())
        self.writer = Writer(client, address, self.options, self.translating, marker, reported)
        self._bindings = BindingSet(self.writer, self.topology.exchange)
        #: The name and the end of each reservation that we hold.
        self._reservations: dict[Delivery, tuple[bytes, bytes]] = {}

    def receiver(self, queue: str) -> Receiver:
        return RedisReceiver(self, queue)

    def count(self, queue: str) -> Counts:
        with self.translating:
            group = self._group_of(queue)
            delayed = keys_of(queue).delayed
            due = self.client.zcount(delayed, "-inf", self._now_ms())
            claims = self._claims(queue, "-", "+", group["pending"])
            held = sum(claims.values())
            ready = self._unread(queue, group) + due + len(claims) - held
            return Counts(ready, self.client.zcard(delayed) - due, held)

    def age_of_oldest(self, queue: str) -> float:
        with self.translating:
            group, now = self._group_of(queue), self._now_ms()
            unread = self.client.xrange(queue, b"(" + group["last-delivered-id"], "+", 1)
            ids = [*self._claims(queue, "-", "+", min(group["pending"], 1))]
            ids += [entry_id.decode() for entry_id, _ in unread]
            delayed = self.client.zrange(keys_of(queue).delayed, 0, 0, withscores=True)
        times = [now, *(position(found)[0] for found in ids), *(due_at for _, due_at in delayed)]
        return float(now - min(times)) / 1000

    def run_on(self, queue: str, script: str, arguments: Sequence[object]) -> Any:
        keys = keys_of(queue)
        with self.translating:
            return self.client.eval(script, len(keys), *keys, *arguments)

    def close(self) -> None:
        self.writer.close()
        self.client.connection_pool.disconnect()

    def _create(self) -> None:
        self.writer.check_server()
        self._require_one_reading_of_path()
        streams = self.topology.queues
        self.writer.call(("EVAL", scripts.CREATE_GROUP, len(streams), *streams, self.options.group))

    def _require_one_reading_of_path(self) -> None:
        """Symfony takes /0 for a stream's name. If it shares the DSN, we would never meet."""
        number = self._database_in_path
        if number and self.writer.call(("EVAL", scripts.HAS_STREAM_IN_DATABASE_0, 0, number))[0]:
            raise TransportMisconfigured(
                f"{self.address} has a stream named '{number}'. {_two_readings(number)}"
            )

    def _store(self, placements: Sequence[Placement]) -> None:
        groups: dict[tuple[str, int], list[bytes]] = {}
        for queue, packet in placements:
            # A sorted set would merge two delayed messages that are alike.
            unique = {"uniqid": secrets.token_hex(8)} if packet.delay else {}
            entry = wrap(packet.body, packet.headers, **unique)
            if self.options.serializer and not packet.delay:
                entry = as_php_string(entry)
            groups.setdefault((queue, packet.delay), []).append(entry)
        keys: list[str] = []
        arguments: list[int | bytes] = []
        for (queue, delay), entries in groups.items():
            keys.append(keys_of(queue).delayed if delay else queue)
            arguments += (delay, len(entries), *entries)
        self.writer.write(scripts.STORE, keys, arguments)

    def _bindings_version(self) -> object:
        return self._bindings.version()

    def _read_bindings(self) -> list[Binding]:
        return self._bindings.read()

    def _bind(self, bindings: Collection[Binding]) -> None:
        self._bindings.add(bindings)

    def _unbind(self, bindings: Collection[Binding]) -> None:
        self._bindings.remove(bindings)

    def _list(self, queue: str) -> Iterator[Delivery]:
        with self.translating:
            group, now = self._group_of(queue), self._now_ms()
            last_read = position(group["last-delivered-id"].decode())
            for page in self._pages(queue, "-"):
                claims = self._claims(queue, page[0][0], page[-1][0], min(group["pending"], _PAGE))
                for delivery in (read_entry(queue, *entry) for entry in page):
                    if delivery.receipt in claims or position(delivery.receipt) > last_read:
                        delivery.state = "in progress" if claims.get(delivery.receipt) else "ready"
                        yield delivery
            for member, due_at in self.client.zscan_iter(keys_of(queue).delayed, count=_PAGE):
                delivery = Delivery(*unwrap(member), queue, member)
                delivery.state = "delayed" if due_at > now else "ready"
                yield delivery

    def _remove(self, deliveries: Sequence[Delivery]) -> None:
        # No MULTI, which a full server refuses.
        with self.translating, self.client.pipeline(transaction=False) as pipeline:
            for queue in {delivery.queue for delivery in deliveries}:
                receipts = [delivery.receipt for delivery in deliveries if delivery.queue == queue]
                if members := [receipt for receipt in receipts if isinstance(receipt, bytes)]:
                    pipeline.zrem(keys_of(queue).delayed, *members)
                if ids := [receipt for receipt in receipts if isinstance(receipt, str)]:
                    pipeline.xdel(queue, *ids).xack(queue, self.options.group, *ids)
            pipeline.execute()

    def _reserve(self, deliveries: Sequence[Delivery], seconds: float) -> Sequence[Delivery]:
        if not deliveries:
            return []
        arguments = [self.options.group, self.foreign_lease_ms, round(seconds * 1000)]
        arguments += [delivery.receipt for delivery in deliveries]
        ends_at, won = self.run_on(deliveries[0].queue, scripts.RESERVE, arguments)
        ours = {deliveries[index]: (name, ends_at) for index, name in won}
        self._reservations |= ours
        return list(ours)

    def _unreserve(self, deliveries: Sequence[Delivery]) -> None:
        arguments: list[bytes] = []
        for delivery in deliveries:
            arguments += self._reservations.pop(delivery)
        self.run_on(deliveries[0].queue, scripts.UNRESERVE, arguments)

    def _pages(self, queue: str, start: str) -> Iterator[list[Any]]:
        newest = self.client.xrevrange(queue, count=1)
        while newest and (page := self.client.xrange(queue, start, newest[0][0], _PAGE)):
            yield page
            start = f"({page[-1][0].decode()}"

    def _unread(self, queue: str, group: dict[str, Any]) -> int:
        """Read entries are usually deleted, so it is quickest to count those that remain."""
        last_read, few = group["last-delivered-id"].decode(), group["pending"] + _PAGE
        total, read = self.run_on(queue, scripts.COUNT, [last_read, few])
        if read < few:
            return int(total - read)
        return sum(map(len, self._pages(queue, f"({last_read}")))

    def _claims(self, queue: str, first: Any, last: Any, most: int) -> dict[str, bool]:
        """The ids of pending entries, each with whether its claim still holds."""
        command = ("XPENDING", queue, self.options.group, first, last, most)
        return {
            entry_id.decode(): idle
            < lease_of(owner.decode(errors="replace"), self.foreign_lease_ms)
            for entry_id, owner, idle, _ in (self.client.execute_command(*command) if most else ())
        }

    def _group_of(self, queue: str) -> dict[str, Any]:
        for flat in self.client.xinfo_groups(queue) if self.client.exists(queue) else ():
            group = {key.decode(): value for key, value in zip(flat[::2], flat[1::2], strict=True)}
            if group["name"] == self.options.group.encode():
                return group
        return {"pending": 0, "last-delivered-id": b"0-0"}

    def _now_ms(self) -> int:
        seconds, microseconds = self.client.time()
        return int(seconds * 1000 + microseconds // 1000)

    def _classify(self, error: BaseException) -> type[TransportError]:
        leave_if_demoted(self.client, error)
        return TransportMisconfigured if is_refusal(error) else TransportError


def _names_in_path(dsn: Dsn, peer_is_symfony: bool) -> dict[str, str]:
    number = database_in_path(dsn)
    if number and peer_is_symfony:
        raise ConfigError(_two_readings(number))
    path = [] if number or is_socket_file(dsn) else dsn.segments
    if len(path) > 3 or (path and path[0].isdigit()):
        raise ConfigError(
            "As in Symfony, the path of a Redis DSN is /STREAM/GROUP/CONSUMER. "
            "For a database number beside those, write ?dbindex=N."
        )
    return dict(zip(("stream", "group", "consumer"), path, strict=False))


def _two_readings(number: str) -> str:
    return (
        f"The path /{number} is a stream's name to Symfony, and a database number to other "
        f"clients. Replace it with ?stream={number} or ?dbindex={number}, on both sides."
    )
