"""The pytest plugin. pytest loads it for every project, so it imports nothing until it is used."""

import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from bridge.testing.testbed import InMemoryMessenger, Testbed


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("messenger_config", "The file that the fixture `messenger` loads.")


@pytest.fixture
def testbed(request: pytest.FixtureRequest) -> Iterator["Testbed"]:
    """In-memory brokers and a clock, for as many applications as you `load`."""
    from bridge.testing.testbed import Testbed

    with Testbed(request.config.rootpath) as testbed:
        yield testbed


@pytest.fixture
def messenger(request: pytest.FixtureRequest, testbed: "Testbed") -> Iterator["InMemoryMessenger"]:
    """The application's own messenger, with every transport in memory."""
    if "bridge.contrib.django.apps" not in sys.modules:
        named = request.config.getini("messenger_config") or os.environ.get("MESSENGER_CONFIG")
        yield testbed.load(named or "config/messenger.yaml")
        return
    from bridge.contrib.django.project import in_memory

    with in_memory(testbed) as loaded:
        yield loaded
