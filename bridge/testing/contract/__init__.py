"""What a transport must do, as pytest classes to inherit. Each needs a fixture `broker`."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from bridge.testing.broker import Broker
from bridge.testing.contract.deletions import DeletionContract
from bridge.testing.contract.delivery import DeliveryContract
from bridge.testing.contract.faults import (
    FaultContract,
    LeaseContract,
    ProcessContract,
    RestartContract,
)
from bridge.testing.contract.looking import LookingContract
from bridge.testing.contract.routing import RoutingContract, SharedRoutingContract
from bridge.testing.rig import Rig

__all__ = [
    "DeletionContract",
    "InProcessContract",
    "LeaseContract",
    "RestartContract",
    "TransportContract",
]


class InProcessContract(DeliveryContract, RoutingContract, FaultContract, LookingContract):
    """The part that holds even for a broker that lives inside one messenger."""

    @pytest.fixture
    def rig(self, broker: Broker, tmp_path: Path) -> Iterator[Rig]:
        with Rig(broker, tmp_path) as rig:
            yield rig


class TransportContract(InProcessContract, SharedRoutingContract, ProcessContract):
    """Add `DeletionContract`, `LeaseContract` if claims expire, `RestartContract` for a server."""
