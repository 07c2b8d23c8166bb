"""Reserves the jobs of one tube. A reservation ends with its connection."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from greenstalk import Client, DeadlineSoonError, Job, NotFoundError, TimedOutError

from bridge.errors import TransportError
from bridge.headers import CRASHES
from bridge.transports.base import Delivery
from bridge.transports.beanstalkd import jobs
from bridge.transports.storing import PollingReceiver

if TYPE_CHECKING:
    from bridge.transports.beanstalkd.transport import BeanstalkdTransport

# A job's body cannot change, so its crashes are counted in steps of priority.
_MOST_CRASHES = 10


class BeanstalkdReceiver(PollingReceiver):
    def __init__(self, transport: "BeanstalkdTransport", queue: str) -> None:
        super().__init__(transport, queue)
        self.renew_interval = min(self.renew_interval, transport.ttr / 3)
        self._transport = transport
        self._client: Client[bytes] | None = None
        #: The priority of each job that is reserved on the present connection.
        self._reserved: dict[int, int] = {}

    def _claim(self, limit: int, timeout: float) -> list[Delivery]:
        deliveries: list[Delivery] = []
        with self._connected() as client, suppress(TimedOutError, DeadlineSoonError):
            while len(deliveries) < limit:
                deliveries.append(self._delivery(client, client.reserve(timeout=0)))
        return deliveries

    def take_all(self, most: int) -> Iterator[Delivery]:
        """Reserve jobs to look at them, and keep the reservations alive meanwhile."""
        renewed_at = time.monotonic()
        while most > 0 and (page := self._claim(min(most, 100), 0)):
            most -= len(page)
            yield from page
            if time.monotonic() - renewed_at > self.renew_interval:
                self._each(list(self._reserved), lambda client, job: client.touch(job))
                renewed_at = time.monotonic()

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        self._each(_ids(deliveries), lambda client, job: client.delete(job), keep=False)

    def release(self, deliveries: Sequence[Delivery]) -> None:
        self._each(_ids(deliveries), self._release, keep=False)

    def release_all(self) -> None:
        self._each(list(self._reserved), self._release, keep=False)

    def renew(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        self._each(_ids(deliveries), lambda client, job: client.touch(job))
        return [delivery for delivery in deliveries if delivery.receipt not in self._reserved]

    def record_crash(self, delivery: Delivery) -> Delivery | None:
        def record(client: "Client[bytes]", job: "Job[bytes]") -> None:
            self._reserved[job.id] = jobs.PRIORITY - delivery.crashes - 1
            # The delay hides it from others for the moment until we have it again.
            client.release(job, self._reserved[job.id], delay=2)
            client.reserve_job(job.id)

        self._each([delivery.receipt], record)
        if delivery.receipt not in self._reserved:
            return None
        delivery.headers[CRASHES] = delivery.crashes + 1
        return delivery

    def close(self) -> None:
        self._reserved.clear()
        if self._client:
            self._client.close()
            self._client = None

    def _release(self, client: "Client[bytes]", job: "Job[bytes]") -> None:
        client.release(job, self._reserved[job.id])

    def _each(
        self,
        job_ids: list[int],
        act: Callable[["Client[bytes]", "Job[bytes]"], None],
        *,
        keep: bool = True,
    ) -> None:
        for job_id in filter(self._reserved.__contains__, job_ids):
            with self._connected() as client:
                try:
                    act(client, Job(job_id, b""))
                except NotFoundError:
                    del self._reserved[job_id]
            if not keep:
                self._reserved.pop(job_id, None)

    def _delivery(self, client: "Client[bytes]", job: "Job[bytes]") -> Delivery:
        stats = client.stats_job(job)
        self._reserved[job.id] = stats["pri"]
        self.renew_interval = min(self.renew_interval, stats["ttr"] / 3)
        delivery = Delivery(*jobs.read(job.body), self.queue, job.id)
        delivery.redelivered = stats["reserves"] > 1 + stats["releases"] + stats["buries"]
        if (
            delivery.redelivered
            and stats["releases"]
            and 0 < jobs.PRIORITY - stats["pri"] <= _MOST_CRASHES
        ):
            delivery.headers[CRASHES] = jobs.PRIORITY - stats["pri"]
        return delivery

    @contextmanager
    def _connected(self) -> Iterator["Client[bytes]"]:
        try:
            with self._transport.translating:
                self._client = self._client or self._transport.connect(watch=self.queue)
                yield self._client
        except TransportError:
            self.close()
            raise


def _ids(deliveries: Sequence[Delivery]) -> list[int]:
    return [delivery.receipt for delivery in deliveries]
