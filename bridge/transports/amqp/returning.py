"""Gives messages back to their queue as fresh copies, where a plain return would harm them.

RabbitMQ marks a returned message as redelivered, and Symfony counts that as a failure. A quorum
queue also counts each return, and drops the message at a limit that a policy may set unseen.
"""

import logging
import pickle
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from tempfile import SpooledTemporaryFile

from amqp.exceptions import AMQPError

from bridge.interrupts import uninterrupted
from bridge.transports.amqp.link import Link, Publication
from bridge.transports.amqp.messages import Arrival, to_message
from bridge.transports.base import Packet

logger = logging.getLogger(__name__)

PAGE = 100
#: Passing more messages than this through a queue takes seconds.
MANY = 10_000

_ROUND = 500
_BYTES_IN_MEMORY = 8 * 1024 * 1024
_ALARM_SECONDS = 3


def open_for_copies(link: Link) -> Link:
    """Another connection, on which publishing is known to work."""
    sending = link.open_another(_ALARM_SECONDS)
    try:
        sending.require_open_for_publishing()
    except BaseException:
        sending.close()
        raise
    return sending


class TakenMessages:
    """Messages of one queue that a link holds. Their bytes wait in a file, as they may be many."""

    def __init__(self, link: Link, queue: str, timeout: float) -> None:
        self.queue = queue
        self._link = link
        self._timeout = timeout
        self._tags: list[int] = []
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115

    def add(self, arrival: Arrival) -> None:
        self._tags.append(arrival.tag)
        pickle.dump((arrival.tag, arrival.steering, *arrival.unpack()), self._file)

    def take(self, count: int) -> list[Arrival]:
        self._renew_deadline(self._link)
        with uninterrupted():
            arrivals = self._link.fetch(self.queue, min(count, PAGE))
            for arrival in arrivals:
                self.add(arrival)
        return arrivals

    @property
    def is_empty(self) -> bool:
        return not any(map(self._link.holds, self._tags))

    def look(self) -> tuple[int, int]:
        """How many messages are still in the queue, and how many consumers it has.

        A quorum queue counts each message that was fetched as a consumer.
        """
        self._renew_deadline(self._link)
        _, messages, consumers = self._link.admin.queue_declare(self.queue, passive=True)
        return messages, consumers

    def return_as_copies(self, with_next: int) -> None:
        """Copies go to the back. So that the order holds, the next messages go round with them."""
        try:
            with closing(open_for_copies(self._link)) as sending:
                self._take_next(with_next)
                self._replace_all(sending)
        except (OSError, AMQPError) as error:
            logger.warning("Messages go back to %s marked as redelivered: %s", self.queue, error)
        self._renew_deadline(self._link)
        self._link.requeue(self._tags)

    def close(self) -> None:
        """What is still held goes back when the link closes, much faster than one by one."""
        self._file.close()

    def _take_next(self, count: int) -> None:
        if count > MANY:
            logger.warning("Passing %d messages through %s, to keep its order.", count, self.queue)
        while count > 0:
            self._renew_deadline(self._link)
            arrivals = self._link.drain(self.queue, min(count, _ROUND))
            for arrival in arrivals:
                self.add(arrival)
            count = count - len(arrivals) if arrivals else 0

    def _replace_all(self, sending: Link) -> None:
        copies = self._copies(sending.frame_max)
        while page := dict(islice(copies, _ROUND)):
            self._renew_deadline(sending, self._link)
            outcome = sending.publish_all([*page.values()])
            not_stored = {*outcome.returned, *outcome.refused}
            self._link.ack([tag for position, tag in enumerate(page) if position not in not_stored])
            self._link.listen(0)

    def _copies(self, frame_max: int) -> Iterator[tuple[int, Publication]]:
        self._file.seek(0)
        for _ in self._tags:
            tag, directions, body, headers = pickle.load(self._file)
            if self._link.holds(tag):
                packet = Packet(body, headers, queue=self.queue)
                message = to_message(packet, directions, frame_max, is_direct=True)
                yield tag, Publication("", self.queue, message)

    def _renew_deadline(self, *links: Link) -> None:
        for link in links:
            link.deadline = time.monotonic() + self._timeout
