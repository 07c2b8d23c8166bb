import logging

from bridge import MessageBus, handler
from shop.messages import InvoiceIssued, ReceiptRequested

logger = logging.getLogger(__name__)


@handler
def attach_invoice(message: InvoiceIssued, bus: MessageBus) -> None:
    logger.info("Order %d has invoice %s.", message.order_id, message.invoice_number)
    bus.dispatch(ReceiptRequested(message.order_id))


@handler
def mail_receipt(message: ReceiptRequested) -> None:
    logger.info("Mailed the receipt of order %d.", message.order_id)
