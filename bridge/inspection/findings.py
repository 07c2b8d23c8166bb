from typing import NamedTuple


class Finding(NamedTuple):
    #: `error`, `warning` or `note`.
    level: str
    text: str
