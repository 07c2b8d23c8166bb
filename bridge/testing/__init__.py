"""The testbed for applications, and the contract that every transport passes, ours or yours."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bridge.testing.broker import Broker

if TYPE_CHECKING:
    from bridge.testing.contract import (
        DeletionContract,
        InProcessContract,
        LeaseContract,
        RestartContract,
        TransportContract,
    )
    from bridge.testing.testbed import InMemoryMessenger, Sent, Testbed

__all__ = [
    "Broker",
    "DeletionContract",
    "InMemoryMessenger",
    "InProcessContract",
    "LeaseContract",
    "RestartContract",
    "Sent",
    "Testbed",
    "TransportContract",
]


def __getattr__(name: str) -> Any:
    # The workers that the contract starts import this package too, and need no pytest.
    if name not in __all__:
        raise AttributeError(f"module 'bridge.testing' has no attribute {name!r}")
    if not name.endswith("Contract"):
        return getattr(import_module("bridge.testing.testbed"), name)
    import pytest

    if "contract" not in globals():
        pytest.register_assert_rewrite("bridge.testing.contract")
    globals()[name] = getattr(import_module("bridge.testing.contract"), name)
    return globals()[name]
