"""Sending in the background: whatever goes wrong, every caller gets an answer."""

import asyncio
import threading

import pytest

from bridge.errors import TransportError
from bridge.routing.courier import Courier, Parcel
from bridge.transports import Packet


def send(courier, *packets):
    async def wait():
        await asyncio.wait_for(courier.send_async(packets), 20)

    asyncio.run(wait())


def test_a_thread_that_cannot_start_fails_its_callers_and_no_later_ones(monkeypatch):
    sent, later = [], Packet(b"later", {})
    courier = Courier(sent.extend)

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch, pytest.raises(TransportError, match="start a thread"):
        patch.setattr(threading.Thread, "start", refuse)
        send(courier, Packet(b"first", {}))
    send(courier, later)
    courier.close()

    assert sent == [later]


def test_a_report_that_raises_costs_no_other_report(caplog):
    courier, outcomes = Courier(lambda packets: None), []

    def fail(error):
        raise ValueError("a bug")

    courier.submit(Parcel(Packet(b"", {}), fail), Parcel(Packet(b"", {}), outcomes.append))
    send(courier, Packet(b"", {}))
    courier.close()

    assert outcomes == [None]
    assert "a bug" in caplog.text


@pytest.mark.parametrize("raised", [SystemExit, StopIteration])
def test_an_error_that_no_future_can_carry_still_reaches_the_caller(raised):
    def fail(packets):
        raise raised

    with pytest.raises(TransportError, match=raised.__name__):
        send(Courier(fail), Packet(b"", {}))


def test_an_error_in_deciding_on_a_retry_reaches_the_caller():
    def fail(argument):
        raise ValueError(type(argument).__name__)

    with pytest.raises(ValueError, match="ValueError"):
        send(Courier(fail, should_retry=fail), Packet(b"", {}))


def test_sending_nothing_ends_without_a_word_to_the_broker():
    batches = []
    courier = Courier(batches.append)

    send(courier)
    courier.close()

    assert batches == []
