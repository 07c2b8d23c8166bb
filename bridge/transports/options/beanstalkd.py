"""beanstalkd's options."""

from pydantic import Field

from bridge.transports.options.common import Name, Options
from bridge.transports.options.durations import SecondsOrZero, WholeSeconds


class BeanstalkdOptions(Options):
    tube_name: Name | None = None
    ttr: WholeSeconds | None = Field(default=None, ge=2)
    # These change nothing here: the worker picks its own waits, and parks what PHP would bury.
    timeout: SecondsOrZero = 0
    bury_on_reject: bool = False
