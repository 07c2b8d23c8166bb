from dataclasses import dataclass
from decimal import Decimal

from bridge import NamedMessage


@dataclass(frozen=True)
class OrderPlaced(NamedMessage):
    message_name = "shop.order.placed"

    order_id: int
    total: Decimal
    currency: str


@dataclass(frozen=True)
class ReceiptRequested(NamedMessage):
    message_name = "shop.receipt.requested"

    order_id: int


@dataclass(frozen=True)
class InvoiceIssued(NamedMessage):
    """The shop's own view of billing's event. The two services share only its name."""

    message_name = "billing.invoice.issued"

    order_id: int
    invoice_number: str
