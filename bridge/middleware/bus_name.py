from bridge.envelope import Envelope
from bridge.middleware.base import CallNext, ChainedMiddleware
from bridge.stamps import BusNameStamp


class BusNameMiddleware(ChainedMiddleware):
    """Records the bus, so that a worker can hand the message to the same one."""

    def __init__(self, bus_name: str) -> None:
        self._stamp = BusNameStamp(bus_name)

    def before(self, call_next: CallNext) -> CallNext:
        def stamp(envelope: Envelope) -> Envelope:
            if not envelope.stamps or envelope.last(BusNameStamp) is None:
                envelope = envelope.with_own_stamp(self._stamp)
            return call_next(envelope)

        return stamp
