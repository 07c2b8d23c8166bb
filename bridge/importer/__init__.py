"""Imports files into a database, directly or through a queue."""

from bridge.importer.rejects import RowError
from bridge.importer.steps import LocalizedColumns, LookUp

__all__ = ["LocalizedColumns", "LookUp", "RowError"]
