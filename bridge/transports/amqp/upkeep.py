"""What a worker mends between messages: its bindings, and stranded delayed messages."""

import logging
import time
from typing import TYPE_CHECKING

from amqp.exceptions import AccessRefused

from bridge.errors import TransportError
from bridge.transports.amqp.link import Link
from bridge.transports.amqp.queues import ready_count
from bridge.transports.chores import Chore

if TYPE_CHECKING:
    from bridge.transports.amqp.transport import AmqpTransport

logger = logging.getLogger(__name__)

_LINE_CHECK_INTERVAL = 30


class Upkeep:
    """Belongs to one connection of a worker."""

    def __init__(self, transport: "AmqpTransport", link: Link, queue: str) -> None:
        self._transport = transport
        self._link = link
        self._queue = queue
        self._may_use_line = True
        self._check_line_at = 0.0
        #: How many stranded messages were other transports'. None if there was no delay line.
        self._foreign_stranded: int | None = 0
        self.run_if_due = Chore(self._mend).run_if_due

    def _mend(self) -> None:
        if self._transport.options.auto_setup:
            self._transport.declarations.restore_bindings(self._link, self._queue)
        try:
            if self._may_use_line:
                self._mend_line()
        except AccessRefused:
            # A worker that never retries needs no rights on the delay line.
            self._may_use_line = False

    def _mend_line(self) -> None:
        transport = self._transport
        if transport.options.auto_setup:
            transport.delays.restore_exits(self._link, self._queue)
        # RabbitMQ logs an error for each look at a queue that does not exist.
        if self._foreign_stranded is None and not transport.delays.is_known_to_exist:
            return
        count = ready_count(self._link, transport.delays.stranded)
        try:
            if count is not None and self._is_junction_missing():
                transport.mend_delay_line()
            if count and count > (self._foreign_stranded or 0):
                count = max(count - transport.send_on_stranded(), 0)
        except TransportError as error:
            logger.warning("Cannot mend the delay line: %s", error)
        else:
            self._foreign_stranded = count

    def _is_junction_missing(self) -> bool:
        if not self._transport.options.auto_setup or time.monotonic() < self._check_line_at:
            return False
        self._check_line_at = time.monotonic() + _LINE_CHECK_INTERVAL
        return not self._transport.delays.has_all_junctions(self._link)
