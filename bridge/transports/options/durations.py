"""Durations as some brokers count them. Each may be a number of seconds, or text such as 90s."""

from functools import partial
from typing import Annotated

from pydantic import BeforeValidator, Field

from bridge.text import SECOND, duration_in

_IN_SECONDS = BeforeValidator(partial(duration_in, SECOND))

#: For timeouts, where Symfony takes 0 for "not set".
SecondsOrZero = Annotated[float, _IN_SECONDS, Field(ge=0)]
WholeSeconds = Annotated[int, _IN_SECONDS]
