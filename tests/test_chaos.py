"""A short form of `make chaos`."""

import pytest

from chaos import trial
from tests.support.servers import NotInstalled


@pytest.mark.timeout(900)
@pytest.mark.parametrize("scenario", ["sqlite", "redis", "rabbitmq"])
def test_no_confirmed_message_is_lost(scenario):
    try:
        result = trial.run(scenario, 3000, rounds=1)
    except NotInstalled as error:
        pytest.skip(str(error))

    assert result.confirmed >= 3000
    assert result.lost == 0


def test_the_harness_reports_loss_if_messages_are_acknowledged_before_their_handler():
    assert trial.run("sqlite", 1500, rounds=1, acks_first=True, quiet_seconds=5).lost > 0
