"""Handlers with a database effect, for the tests of the outbox and the inbox."""

from dataclasses import dataclass

from sqlalchemy import text
from sqlalchemy.orm import Session

from bridge import NamedMessage


@dataclass(frozen=True)
class Booked(NamedMessage):
    message_name = "ledger.booked"
    number: int
    table: str

    @property
    def insert(self):
        return text(f"INSERT INTO {self.table} VALUES ({self.number})")


def book(message: Booked, session: Session):
    session.execute(message.insert)
