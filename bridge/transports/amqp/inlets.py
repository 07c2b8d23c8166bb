"""Keeps a queue that may be full from holding up the delayed messages of a whole exchange.

Those all leave the delay line through one queue, which stops after 32 refusals. So a queue that
rejects when it is full is bound through an inlet, where they wait in a queue of its own:

    exchange -> <queue>.inlet -- delayed --> <queue>.due --> <queue>
                              -- others --> <queue>.direct -> <queue>
"""

from bridge.transports.amqp.link import Link
from bridge.transports.amqp.queues import HANDING_ON, Arguments, Queue, declare_exchange
from bridge.transports.amqp.steering import Destination


def may_reject(arguments: Arguments) -> bool:
    return str(arguments.get("x-overflow", "")).startswith("reject-publish")


def inlet_of(queue: str) -> str:
    return f"{queue}.inlet"


def waiting_room(queue: str) -> Queue:
    onward = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}
    return Queue(f"{queue}.due", HANDING_ON | onward | {"x-message-ttl": 0})


def connect_inlet(link: Link, queue: str, exchange: str) -> None:
    direct = f"{queue}.direct"
    declare_exchange(link, direct, "fanout")
    link.admin.queue_bind(queue, direct)
    declare_exchange(link, inlet_of(queue), "headers", {"alternate-exchange": direct})
    is_delayed = Destination(exchange, is_exchange=True).header
    link.admin.queue_bind(waiting_room(queue).name, inlet_of(queue), arguments=is_delayed)
