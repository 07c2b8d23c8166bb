"""Run `uvicorn fastapi_shop.api:app`, and `messenger -c messenger.yaml consume --all`."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, HTTPException
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from bridge.contrib.fastapi import Bus, messenger_lifespan
from bridge.stamps import TransactionStamp
from fastapi_shop.messages import OrderPlaced

ROOT = Path(__file__).parent.parent
IN_STOCK = 10

engine = create_async_engine(
    os.environ.get("DATABASE_URL", f"sqlite+aiosqlite:///{ROOT}/var/shop.db")
)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "shop_order"

    id: Mapped[int] = mapped_column(primary_key=True)
    quantity: Mapped[int]


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    (ROOT / "var").mkdir(exist_ok=True)
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    async with messenger_lifespan(ROOT / "messenger.yaml")(app):
        yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


@app.post("/orders")
async def place_order(quantity: int, bus: Bus) -> int:
    async with AsyncSession(engine) as session, session.begin():
        session.add(order := Order(quantity=quantity))
        await session.flush()
        await bus.dispatch_async(OrderPlaced(order.id), TransactionStamp(session))
        if quantity > IN_STOCK:
            raise HTTPException(409, "Out of stock.")  # The message is rolled back too.
        return order.id
