"""Tells a server that refuses us from one that is in trouble, which waiting will mend."""

import re

from redis import AuthenticationError, ResponseError
from redis.exceptions import AuthorizationError

# Matched in the text, as a script wraps the errors of its commands, and redis-py cuts off codes.
_PASSING_TROUBLE = re.compile(
    r"used memory > 'maxmemory'|read.?only (replica|slave)|with (replica|slave) instances"
    r"|Link with (MASTER|PRIMARY) is down|\b(BUSY|LOADING|MISCONF|NOREPLICAS|UNBLOCKED)\b"
)
_REFUSED_CONNECTION = re.compile(
    r"CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER|ALERT_CERTIFICATE_REQUIRED|ALERT_UNKNOWN_CA"
    # What the sentinels have answered reaches us only as text.
    r"|AuthenticationError|NoPermissionError"
)


def is_refusal(error: BaseException) -> bool:
    """An answer such as an ACL's, a cluster's or "unknown command" will be the same next time."""
    if isinstance(error, ResponseError):
        return not _PASSING_TROUBLE.search(str(error))
    if isinstance(error, AuthenticationError | AuthorizationError):
        return True
    return bool(_REFUSED_CONNECTION.search(str(error)))
