from dataclasses import dataclass

from bridge import NamedMessage, handler


@dataclass(frozen=True)
class OrderPlaced(NamedMessage):
    message_name = "shop.order.placed"

    order_id: int


@handler
async def confirm(message: OrderPlaced) -> None:
    print(f"Confirmed order {message.order_id}")
