import logging
from collections.abc import Iterator

from billing.ledger import Ledger
from billing.messages import InvoiceIssued, OrderPlaced
from bridge import MessageBus, Subscriber

logger = logging.getLogger(__name__)


class InvoiceSubscriber(Subscriber):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    @classmethod
    def handled_messages(cls) -> Iterator[tuple[type, dict[str, str]]]:
        yield OrderPlaced, {"bus": "shared.message.bus"}

    def __call__(self, order: OrderPlaced, bus: MessageBus) -> None:
        number = self._ledger.book(order.order_id, order.currency)
        logger.info("Invoiced order %d for %s %s.", order.order_id, order.total, order.currency)
        bus.dispatch(InvoiceIssued(order_id=order.order_id, invoice_number=number))
