"""beanstalkd's options."""

from pydantic import Field, NonNegativeFloat

from bridge.transports.options.common import Name, Options


class BeanstalkdOptions(Options):
    tube_name: Name | None = None
    ttr: int | None = Field(default=None, ge=2)
    # These change nothing here: the worker picks its own waits, and parks what PHP would bury.
    timeout: NonNegativeFloat = 0
    bury_on_reject: bool = False
