from dataclasses import dataclass

from bridge import NamedMessage, handler
from django_shop.models import Order


@dataclass(frozen=True)
class OrderPlaced(NamedMessage):
    message_name = "shop.order.placed"

    order_id: int


@handler
def confirm(message: OrderPlaced) -> None:
    Order.objects.filter(id=message.order_id).update(is_confirmed=True)
    print(f"Confirmed order {message.order_id}", flush=True)
