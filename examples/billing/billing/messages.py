from decimal import Decimal

from bridge import NamedModel


class OrderPlaced(NamedModel):
    """Billing's own view of the shop's event. The two services share only its name."""

    message_name = "shop.order.placed"

    order_id: int
    total: Decimal
    currency: str


class InvoiceIssued(NamedModel):
    message_name = "billing.invoice.issued"

    order_id: int
    invoice_number: str
