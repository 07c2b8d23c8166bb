"""The options of PostgreSQL, MySQL and SQLite."""

from pydantic import Field

from bridge.transports.options.common import Options
from bridge.validation import Duration, Milliseconds


class SqlOptions(Options):
    table_name: str = Field(default="messenger_messages", pattern=r"^(\w+\.)?\w{1,48}$")
    redeliver_timeout: Duration = 3600
    keep_handled: Duration | None = None
    use_notify: bool = True
    # These change nothing here: an idle worker both listens and polls.
    check_delayed_interval: Milliseconds = 60000
    get_notify_timeout: Milliseconds = 0
