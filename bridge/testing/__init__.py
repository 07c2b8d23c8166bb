"""The contract that every transport passes, ours or yours. Needs the `testing` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bridge.testing.broker import Broker

if TYPE_CHECKING:
    from bridge.testing.contract import (
        InProcessContract,
        LeaseContract,
        RestartContract,
        TransportContract,
    )

__all__ = ["Broker", "InProcessContract", "LeaseContract", "RestartContract", "TransportContract"]


def __getattr__(name: str) -> Any:
    # The workers that the contract starts import this package too, and need no pytest.
    if name not in __all__:
        raise AttributeError(f"module 'bridge.testing' has no attribute {name!r}")
    import pytest

    if "contract" not in globals():
        pytest.register_assert_rewrite("bridge.testing.contract")
    globals()[name] = getattr(import_module("bridge.testing.contract"), name)
    return globals()[name]
