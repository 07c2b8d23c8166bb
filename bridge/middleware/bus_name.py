from bridge.envelope import Envelope
from bridge.middleware.base import CallNext
from bridge.stamps import BusNameStamp


class BusNameMiddleware:
    """Records the bus, so that a worker can hand the message to the same one."""

    def __init__(self, bus_name: str) -> None:
        self._stamp = BusNameStamp(bus_name)

    def __call__(self, envelope: Envelope, call_next: CallNext) -> Envelope:
        if not envelope.stamps or envelope.last(BusNameStamp) is None:
            envelope = envelope.with_stamps(self._stamp)
        return call_next(envelope)
