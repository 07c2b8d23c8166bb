import random


class Backoff:
    """Pauses that double, with jitter so that workers do not all come back at once."""

    def __init__(self, first: float = 0.1, longest: float = 5.0) -> None:
        self._first = first
        self._longest = longest
        self.reset()

    def reset(self) -> None:
        self._pause = self._first

    def next(self) -> float:
        pause, self._pause = self._pause, min(self._pause * 2, self._longest)
        return pause * random.uniform(0.75, 1)
