"""What the fragments in docs/ take for granted."""

# ruff: noqa: F401
import time
from dataclasses import dataclass
from decimal import Decimal

from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from bridge import Envelope, MessageBus, Messenger, NamedMessage, Subscriber, handler
from bridge.publish import Document, Publisher, events_disabled
from bridge.stamps import DelayStamp

CONFIG = """
messenger:
  subscribers: [tests.support.docs_context]
  buses: {shared.message.bus: ~}
  transports: {orders: 'sqlite:///app.db'}
  connections: {default: 'sqlite:///app.db'}
  publish:
    targets: {storage: 'sqlite:///storage.db'}
    resources: {order: {table: orders, target: storage}}
  routing: {docs.order.placed: orders}
"""


@dataclass(frozen=True)
class OrderPlaced(NamedMessage):
    message_name = "docs.order.placed"
    order_id: int


@dataclass(frozen=True)
class FindOrder(NamedMessage):
    message_name = "docs.order.find"
    order_id: int


@handler
def find(query: FindOrder):
    return query.order_id


class Ledger:
    pass


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)


order = OrderPlaced(1)
orders = [order]
