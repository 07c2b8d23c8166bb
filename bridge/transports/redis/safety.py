"""Whether a server keeps what it confirms. It is asked with INFO: managed ones forbid CONFIG."""

import logging
from enum import Enum

from bridge.errors import TransportMisconfigured

logger = logging.getLogger(__name__)


class Condition(Enum):
    REPLICATED = b"replicated"
    #: It has no replica, and an append-only file.
    LOGGED = b"logged"
    #: It has neither.
    UNSAVED = b"unsaved"
    #: It forbids INFO.
    UNKNOWN = b"unknown"
    #: The transport says `durable: false`, or the server is a replica.
    UNCHECKED = b"unchecked"
    # In the conditions below, nothing is written.
    CUT_OFF = b"cut off"
    EVICTING = b"evicting"
    CLUSTER = b"cluster"


# A primary that lost its replica and a replica that was just promoted both stand alone, but only
# the first may have been replaced. The marker tells them apart: it holds the replication id under
# which a replica was last seen, and a promotion moves that id to `master_replid2`.
_INSPECT = r"""
local function info(section)
    local text = redis.pcall('INFO', section)
    return type(text) == 'string' and text or ''
end

local function field(text, name)
    return string.match(text, '\n' .. name .. ':([^\r\n]*)')
end

local function inspect(marker, is_durable)
    if field(info('cluster'), 'cluster_enabled') == '1' then return 'cluster' end
    if not is_durable then return 'unchecked' end

    local memory = info('memory')
    if memory == '' then return 'unknown' end
    -- The volatile policies evict only keys that expire, and ours do not.
    local policy = field(memory, 'maxmemory_policy') or ''
    if string.find(policy, '^allkeys') and field(memory, 'maxmemory') ~= '0' then
        return 'evicting', policy
    end

    local replication = info('replication')
    -- A replica refuses the write by itself, and says why.
    if field(replication, 'role') == 'slave' then return 'unchecked' end
    local id, marked = field(replication, 'master_replid'), redis.call('GET', marker)
    -- A backup tool also connects as a replica, but has no port.
    if string.find(replication, 'port=[1-9]%d*,state=online') then
        -- A full server refuses this, and must still be drained.
        if id and marked ~= id then redis.pcall('SET', marker, id) end
        return 'replicated'
    end
    if marked then
        local was_promoted = string.find(field(replication, 'master_replid2') or '', '[^0]')
        if marked == id or not was_promoted then return 'cut off' end
        redis.call('DEL', marker)
    end
    return field(info('persistence'), 'aof_enabled') == '0' and 'unsaved' or 'logged'
end
"""


def after_inspection(script: str) -> str:
    """A script that runs the given one only on a fit server, and returns {condition, detail}.

    It takes the marker as one more key, and whether the transport is durable as one more argument.
    """
    return f"""{_INSPECT}
local condition, detail = inspect(table.remove(KEYS), table.remove(ARGV) == '1')
if condition ~= 'cut off' and condition ~= 'evicting' and condition ~= 'cluster' then
{script}
end
return {{condition, detail or ''}}
"""


_WARNINGS = {
    Condition.UNSAVED: (
        "%s has neither an append-only file nor a replica, so a crash loses messages. "
        "Set `appendonly yes` on the server, or `durable: false` on the transport to accept that."
    ),
    Condition.UNKNOWN: (
        "%s forbids INFO, so we cannot tell whether it evicts messages or has lost its replica. "
        "Add +info to the user's ACL, or set `durable: false` on the transport to accept that."
    ),
}


def judge(address: str, reply: list[bytes], reported: set[Condition]) -> Condition:
    """Refuse a server that would lose messages, and report a doubtful one once."""
    condition = Condition(reply[0])
    if condition is Condition.CLUSTER:
        raise TransportMisconfigured(
            f"{address}: it is in cluster mode, and fan-out is atomic on one server only. "
            "Use a server without cluster mode, with Sentinel for failover."
        )
    if condition is Condition.EVICTING:
        raise TransportMisconfigured(
            f"{address}: its maxmemory-policy is {reply[1].decode()}, which deletes whole queues "
            "when memory runs short. Set `maxmemory-policy noeviction` on the server, or "
            "`durable: false` on the transport to accept the loss."
        )
    if condition in _WARNINGS and condition not in reported:
        reported.add(condition)
        logger.warning(_WARNINGS[condition], address)
    return condition
