from collections.abc import Iterator, Sequence

from sqlalchemy import Connection, bindparam, text

from bridge.publish import Document, EntityEvent, Publisher

OFFERS = text("""
    SELECT product.id, sku, price, locale, name, store, quantity
    FROM product
    JOIN product_name ON product_name.product_id = product.id
    JOIN stock ON stock.product_id = product.id
    WHERE product.id IN :ids
""").bindparams(bindparam("ids", expanding=True))


class ProductPublisher(Publisher):
    """One document for each store that stocks a product, in each locale that names it."""

    subscribed_events = ("Entity.product.*", "Entity.product_name.*", "Entity.stock.*")

    def affected_ids(self, events: Sequence[EntityEvent], connection: Connection) -> Iterator[int]:
        for event in events:
            if event.table == "product":
                yield from (event.id, event.old_id)
            else:
                yield from event.values_of("product_id")

    def documents(self, ids: Sequence[int], connection: Connection) -> Iterator[Document]:
        for row in connection.execute(OFFERS, {"ids": ids}):
            data = {"sku": row.sku, "name": row.name, "price": row.price}
            yield Document(row.id, data | {"available": row.quantity != 0}, row.store, row.locale)
