"""Declares queues, and keeps messages out of a quorum queue until it would survive a kill.

RabbitMQ writes a new quorum queue's name to disk up to a second after it has created the queue. If
it is killed before then, the queue loses what it has confirmed, and never answers again. So the
creator waits, and only then opens the queue's gate: an exchange that is bound to it, and that
RabbitMQ deletes along with it. Until the gate is there, nobody binds the queue or sends to it.
"""

import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from typing import Any, NamedTuple

from amqp import spec
from amqp.exceptions import ChannelError, NotFound, PreconditionFailed, ResourceLocked

from bridge.transports.amqp.link import Link

logger = logging.getLogger(__name__)

Arguments = Mapping[str, Any]

QUEUE_TYPE = "x-queue-type"
QUORUM = {QUEUE_TYPE: "quorum"}
#: Such a queue keeps an expired message until the next queue has stored it.
HANDING_ON = QUORUM | {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
#: Creating many queues may outlast a send's deadline, as long as each step takes less than this.
STEP_SECONDS = 2

_SETTLE_SECONDS = 2
_ANSWER_SECONDS = 5
_REPAIR_SECONDS = 30


class Queue(NamedTuple):
    name: str
    arguments: Arguments
    #: If it exists, its present arguments stay, and no difference is an error.
    may_differ: bool = False


class QueueMaker:
    def __init__(self) -> None:
        #: Which of the queues so far are quorum queues. A virtual host may make that the default.
        self._is_quorum: dict[str, bool] = {}

    def is_quorum(self, name: str) -> bool:
        return self._is_quorum.get(name, False)

    def is_classic(self, name: str) -> bool:
        """A queue that we have not declared is neither."""
        return self._is_quorum.get(name) is False

    def declare(self, link: Link, queues: Iterable[Queue]) -> None:
        """Return when all of them may take messages. They share one wait."""
        young: list[Queue] = []
        inherited: list[Queue] = []
        for queue in queues:
            is_new = self._declare(link, queue)
            if not self.is_quorum(queue.name):
                continue
            if is_new:
                young.append(queue)
            elif has_exchange(link, gate_of(queue.name)):
                link.admin.queue_bind(queue.name, gate_of(queue.name))
            else:
                inherited.append(queue)
        if young or inherited:
            link.pause(_SETTLE_SECONDS)
        for queue in young:
            _open_gate(link, queue.name)
        for queue in inherited:
            _repair_if_damaged(link, queue)
            _open_gate(link, queue.name)

    def _declare(self, link: Link, queue: Queue) -> bool:
        """Returns whether the queue was missing."""
        name, kind = queue.name, queue.arguments.get(QUEUE_TYPE)
        is_new = ready_count(link, name) is None
        if is_new and kind == "quorum":
            _note_creation(link, name)
        if is_new or not queue.may_differ:
            declare_queue(link, name, queue.arguments)
        if name not in self._is_quorum:
            self._is_quorum[name] = kind == "quorum" if kind else _became_quorum(link, queue)
        if is_new and not kind and self._is_quorum[name]:
            _note_creation(link, name)
        return is_new


def gate_of(queue: str) -> str:
    return f"{queue}.settled"


def replicated(link: Link) -> dict[str, Any]:
    """RabbitMQ 4 drops a message from a quorum queue after 20 deliveries, unless told not to."""
    return QUORUM | ({"x-delivery-limit": -1} if link.major_version >= 4 else {})


def declare_exchange(link: Link, name: str, kind: str, arguments: Arguments | None = None) -> None:
    link.admin.exchange_declare(name, kind, durable=True, auto_delete=False, arguments=arguments)


def declare_queue(link: Link, name: str, arguments: Arguments) -> None:
    link.admin.queue_declare(name, durable=True, auto_delete=False, arguments=_typed(arguments))


def difference(link: Link, name: str, arguments: Arguments) -> str:
    """RabbitMQ's words for how a queue differs from these arguments. AMQP has no way to ask."""
    try:
        declare_queue(link, name, arguments)
    except PreconditionFailed as error:
        return str(error)
    return ""


def difference_from_classic(link: Link, name: str, arguments: Arguments) -> str:
    return difference(link, name, {**arguments, QUEUE_TYPE: "classic"})


def has_exchange(link: Link, name: str) -> bool:
    try:
        link.admin.exchange_declare(name, "", passive=True)
    except NotFound:
        return False
    return True


def ready_count(link: Link, queue: str) -> int | None:
    """None if there is no such queue."""
    try:
        return int(link.admin.queue_declare(queue, passive=True).message_count)
    except NotFound as error:
        # The same code stands for a queue whose node is down, and that one is not empty.
        if error.method_sig != spec.Queue.Declare or "no queue" not in str(error):
            raise
        return None


def _became_quorum(link: Link, queue: Queue) -> bool:
    return "'quorum'" in difference_from_classic(link, queue.name, queue.arguments)


def _creation_note(queue: str) -> str:
    """An exchange that exists from the queue's creation until its gate opens."""
    return f"{queue}.creating"


def _note_creation(link: Link, queue: str) -> None:
    link.allow(STEP_SECONDS)
    link.admin.exchange_delete(gate_of(queue))
    declare_exchange(link, _creation_note(queue), "fanout")


def _open_gate(link: Link, queue: str) -> None:
    link.allow(STEP_SECONDS)
    link.admin.exchange_declare(gate_of(queue), "fanout", durable=True, auto_delete=True)
    link.admin.queue_bind(queue, gate_of(queue))
    link.admin.exchange_delete(_creation_note(queue))


def _repair_if_damaged(link: Link, queue: Queue) -> None:
    give_up_at = time.monotonic() + _REPAIR_SECONDS
    while _is_damaged(link, queue.name):
        if time.monotonic() > give_up_at:
            raise TimeoutError(f"the queue {queue.name} does not answer")
        _replace(link, queue)
        link.pause(_SETTLE_SECONDS)


def _is_damaged(link: Link, queue: str) -> bool:
    """Only a queue that never got a message of ours counts, so deleting it loses nothing."""
    link.allow(STEP_SECONDS)
    if has_exchange(link, gate_of(queue)) or not has_exchange(link, _creation_note(queue)):
        return False
    if ready_count(link, queue):
        return False
    # A request that gets no answer blocks its channel for good, so it has a connection of its own.
    with closing(link.open_another(_ANSWER_SECONDS)) as asking, suppress(ChannelError):
        try:
            asking.fetch(queue, 1)
        except TimeoutError:
            return True
    return False


def _replace(link: Link, queue: Queue) -> None:
    with closing(link.open_another(_REPAIR_SECONDS)) as repairing:
        try:
            # An exclusive queue serves as a lock, or one repair could delete another's new queue.
            repairing.admin.queue_declare(f"{queue.name}.repair", exclusive=True)
        except ResourceLocked:
            return
        if _is_damaged(repairing, queue.name):
            logger.warning("RabbitMQ never finished creating %s. Creating it again.", queue.name)
            repairing.admin.queue_delete(queue.name)
            declare_queue(repairing, queue.name, queue.arguments)


def _typed(arguments: Arguments) -> dict[str, Any]:
    """A DSN or an environment variable gives numbers as text, which RabbitMQ refuses."""
    numeric = ("-ttl", "-expires", "-length", "-bytes", "-priority", "-limit", "-timeout", "-size")
    return {
        name: int(value) if name.endswith(numeric) and str(value).lstrip("-").isdigit() else value
        for name, value in arguments.items()
    }
