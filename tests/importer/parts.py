"""Schemas, steps and writers that the tests name in their configuration."""

import os
import time
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import marshmallow
from pydantic import BaseModel, Field
from sqlalchemy import text


@dataclass
class DataclassRow:
    sku: str
    name: str
    price: Decimal | None = None
    qty: int = 99


@dataclass
class TimedRow:
    sku: str
    seen_at: datetime
    price: Decimal


def time_out(row):
    raise TimeoutError("the tax service")


class ModelRow(BaseModel):
    sku: str
    name: str = Field(alias="title")
    price: Decimal | None = None
    qty: int = 99


class MarshmallowRow(marshmallow.Schema):
    sku = marshmallow.fields.String(required=True)
    name = marshmallow.fields.String(required=True, data_key="title")
    price = marshmallow.fields.Decimal(allow_none=True)
    qty = marshmallow.fields.Integer(load_default=99)


def refuse_thirteen(row):
    if row["sku"] == "13":
        raise ValueError("unlucky")
    return row


def wait_at_gate(row):
    """Stops in the middle of a chunk, until the file named by GATE is gone."""
    gate = Path(os.environ["GATE"])
    if row["sku"] == "750" and gate.exists():
        gate.write_text(str(os.getpid()))
        while gate.exists():
            time.sleep(0.01)
    return row


class NamesWriter:
    def write(self, rows, connection):
        names = [
            {"sku": f"{row['sku']}/{locale}", "name": fields["name"]}
            for row in rows
            for locale, fields in row["localized"].items()
        ]
        connection.execute(text("INSERT INTO goods (sku, name) VALUES (:sku, :name)"), names)
