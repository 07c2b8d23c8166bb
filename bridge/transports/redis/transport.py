"""Sending to, counting and listing Redis streams."""

import json
import secrets
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from redis import AuthenticationError, RedisError, ResponseError
from redis.exceptions import NoPermissionError

from bridge.errors import ConfigError, TransportError, TransportMisconfigured
from bridge.routing.topics import Binding
from bridge.transports.base import Counts, Delivery, Receiver, TransportContext
from bridge.transports.drivers import Pool, Translating
from bridge.transports.dsn import Dsn
from bridge.transports.options import RedisOptions
from bridge.transports.redis import scripts
from bridge.transports.redis.connecting import Line, connect, is_socket_file, leave_if_demoted
from bridge.transports.redis.layout import as_php_string, keys_of, lease_of, position, read_entry
from bridge.transports.redis.receiver import RedisReceiver
from bridge.transports.storing import ListingTransport, Placement
from bridge.transports.topology import Topology
from bridge.transports.wrapping import unwrap, wrap

_PAGE = 200


class RedisTransport(ListingTransport):
    def __init__(self, dsn: Dsn, options: Mapping[str, Any], context: TransportContext) -> None:
        path = [] if is_socket_file(dsn) else dsn.segments
        if len(path) > 3 or (path and path[0].isdigit()):
            raise ConfigError(
                "As in Symfony, the path of a Redis DSN is /STREAM/GROUP/CONSUMER. "
                "For a database number, write ?dbindex=N."
            )
        from_path = dict(zip(("stream", "group", "consumer"), path, strict=False))
        self.options = RedisOptions.combine(options, dsn.query, from_path, block=options)
        client, address = connect(dsn, self.options, context.root)
        super().__init__(address, Topology.of(self.options, self.options.stream or "messages"))
        self.client: Any = client
        # Entries are read as the server sends them, which is the same in every redis-py.
        for command in ("XREADGROUP", "XRANGE", "XREVRANGE", "XPENDING", "XINFO GROUPS"):
            client.set_response_callback(command, lambda reply, **_: reply)
        self.translating = Translating(address, (RedisError, OSError), self._classify)
        self.foreign_lease_ms = round(self.options.redeliver_timeout * 1000)
        self._lines: Pool[Line] = Pool()
        self._bindings_key = f"{self.topology.exchange}__bindings"
        self._version_key = f"{self._bindings_key}_version"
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
        times = [now, *(position(it)[0] for it in ids), *(due_at for _, due_at in delayed)]
        return float(now - min(times)) / 1000

    def close(self) -> None:
        self._lines.close()
        self.client.connection_pool.disconnect()

    def _create(self) -> None:
        with self.translating:
            for queue in self.topology.queues:
                # A server that is full refuses the command even for a group that it has.
                if "name" in self._group_of(queue):
                    continue
                try:
                    self.client.xgroup_create(queue, self.options.group, "0", mkstream=True)
                except ResponseError as error:
                    if "BUSYGROUP" not in str(error):
                        raise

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
        self._call("EVAL", scripts.STORE, len(keys), *keys, *arguments)

    def _call(self, *command: object) -> Any:
        """For what every send needs. The client's own way takes longer than the round trip."""
        deadline = time.monotonic() + self.options.send_timeout
        with self.translating:
            return self._lines.use(lambda it: it.call(command), lambda: Line(self.client), deadline)

    def _bindings_version(self) -> object:
        return self._call("GET", self._version_key)

    def _read_bindings(self) -> list[Binding]:
        members = self._call("SMEMBERS", self._bindings_key)
        return [(queue, key) for queue, key in json.loads(b"[%b]" % b",".join(members))]

    def _bind(self, bindings: Collection[Binding]) -> None:
        if set(bindings).difference(self._read_bindings()):
            self._change_bindings("SADD", bindings)

    def _unbind(self, bindings: Collection[Binding]) -> None:
        self._change_bindings("SREM", bindings)

    def _change_bindings(self, command: str, bindings: Collection[Binding]) -> None:
        with self.translating, self.client.pipeline() as pipeline:
            pipeline.execute_command(command, self._bindings_key, *map(json.dumps, bindings))
            pipeline.set(self._version_key, secrets.token_hex(8)).execute()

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
        with self.translating, self.client.pipeline() as pipeline:
            for queue in {delivery.queue for delivery in deliveries}:
                receipts = [delivery.receipt for delivery in deliveries if delivery.queue == queue]
                if members := [receipt for receipt in receipts if isinstance(receipt, bytes)]:
                    pipeline.zrem(keys_of(queue).delayed, *members)
                if ids := [receipt for receipt in receipts if isinstance(receipt, str)]:
                    pipeline.xack(queue, self.options.group, *ids).xdel(queue, *ids)
            pipeline.execute()

    def _reserve(self, deliveries: Sequence[Delivery], seconds: float) -> Sequence[Delivery]:
        if not deliveries:
            return []
        arguments = [self.options.group, self.foreign_lease_ms, round(seconds * 1000)]
        arguments += [delivery.receipt for delivery in deliveries]
        ends_at, won = self._run_on(deliveries[0].queue, scripts.RESERVE, arguments)
        ours = {deliveries[index]: (name, ends_at) for index, name in won}
        self._reservations |= ours
        return list(ours)

    def _unreserve(self, deliveries: Sequence[Delivery]) -> None:
        arguments: list[bytes] = []
        for delivery in deliveries:
            arguments += self._reservations.pop(delivery)
        self._run_on(deliveries[0].queue, scripts.UNRESERVE, arguments)

    def _run_on(self, queue: str, script: str, arguments: Sequence[object]) -> Any:
        keys = keys_of(queue)
        with self.translating:
            return self.client.eval(script, len(keys), *keys, *arguments)

    def _pages(self, queue: str, start: str) -> Iterator[list[Any]]:
        newest = self.client.xrevrange(queue, count=1)
        while newest and (page := self.client.xrange(queue, start, newest[0][0], _PAGE)):
            yield page
            start = f"({page[-1][0].decode()}"

    def _unread(self, queue: str, group: dict[str, Any]) -> int:
        """Read entries are usually deleted, so it is quickest to count those that remain."""
        last_read, few = group["last-delivered-id"].decode(), group["pending"] + _PAGE
        with self.client.pipeline() as pipeline:
            total, read = pipeline.xlen(queue).xrange(queue, "-", last_read, few).execute()
        if len(read) < few:
            return int(total) - len(read)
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
        is_refusal = isinstance(error, AuthenticationError | NoPermissionError)
        signs = ("NOGROUP", "no such key", "WRONGTYPE", "CERTIFICATE_VERIFY_FAILED")
        is_misconfigured = is_refusal or any(sign in str(error) for sign in signs)
        return TransportMisconfigured if is_misconfigured else TransportError
