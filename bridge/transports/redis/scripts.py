"""Lua for the steps that must be atomic. A script for one queue takes the keys of `keys_of`."""

from bridge.transports.redis.layout import RELEASED

_NOW = """
local function now_ms()
    local time = redis.call('TIME')
    return time[1] * 1000 + math.floor(time[2] / 1000)
end
"""

_HELPERS = f"""
local stream, delayed, crash_counts, reserved = unpack(KEYS)

local function as_table(flat)
    local fields = {{}}
    for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
    return fields
end

local function is_after(id, other)
    local time, sequence = string.match(id, '(%d+)-(%d+)')
    local other_time, other_sequence = string.match(other, '(%d+)-(%d+)')
    if time ~= other_time then return tonumber(time) > tonumber(other_time) end
    return tonumber(sequence) > tonumber(other_sequence)
end

-- In milliseconds. Nil for the consumer of another program.
local function lease_of(consumer)
    if consumer == '{RELEASED}' then return 0 end
    return tonumber(string.match(consumer, '^bridge%-(%d+)%-'))
end

-- A full server refuses to grow, and needs us to go on consuming. Any other refusal is raised.
local function call_unless_full(...)
    local reply = redis.pcall(...)
    if type(reply) ~= 'table' or not reply.err then return true end
    if string.find(reply.err, 'OOM ') then return false end
    return redis.call(...)
end
"""

# Each key is a stream, or with a delay a sorted set. ARGV has for each: delay, count, the entries.
STORE = f"""{_NOW}
local at = 1
for _, key in ipairs(KEYS) do
    local delay, last = tonumber(ARGV[at]), at + 1 + ARGV[at + 1]
    for i = at + 2, last do
        if delay == 0 then
            redis.call('XADD', key, '*', 'message', ARGV[i])
        else
            redis.call('ZADD', key, string.format('%d', now_ms() + delay + 1), ARGV[i])
        end
    end
    at = last + 1
end
"""

# KEYS: streams. ARGV: a group. A full server refuses XGROUP CREATE even for one that it has.
CREATE_GROUP = """
local function has_group(stream)
    if redis.call('EXISTS', stream) == 0 then return false end
    for _, flat in ipairs(redis.call('XINFO', 'GROUPS', stream)) do
        if flat[2] == ARGV[1] then return true end
    end
    return false
end

for _, stream in ipairs(KEYS) do
    if not has_group(stream) then
        redis.call('XGROUP', 'CREATE', stream, ARGV[1], '0', 'MKSTREAM')
    end
end
"""

# KEYS: the set of bindings, and its version. ARGV: SADD or SREM, a new version, the bindings.
CHANGE_BINDINGS = """
for i = 3, #ARGV do redis.call(ARGV[1], KEYS[1], ARGV[i]) end
redis.call('SET', KEYS[2], ARGV[2])
"""

# Moves due messages to the stream, and takes over released and expired entries.
# ARGV: group, consumer, limit, lease of foreign consumers, as_php, idle time of a dead consumer.
# Returns the number of groups, and {id, fields, was it released, crashes} for each entry.
RECLAIM = f"""{_NOW}{_HELPERS}
local group, me, limit, foreign_lease = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4]
local consumers = redis.call('XINFO', 'CONSUMERS', stream, group)
local now = string.format('%d', now_ms())

local reservations = redis.call('ZCARD', reserved)
if reservations > 0 then redis.call('ZREMRANGEBYSCORE', reserved, '-inf', now) end

for _, json in ipairs(redis.call('ZRANGEBYSCORE', delayed, '-inf', now, 'LIMIT', 0, 2000)) do
    if reservations == 0 or not redis.call('ZSCORE', reserved, redis.sha1hex(json)) then
        local entry = ARGV[5] == '1' and 's:' .. #json .. ':"' .. json .. '";' or json
        if not call_unless_full('XADD', stream, '*', 'message', entry) then break end
        redis.call('ZREM', delayed, json)
    end
end

local taken = {{}}
local function take(id, owner)
    if reservations > 0 and redis.call('ZSCORE', reserved, id) then return end
    local entry = redis.call('XCLAIM', stream, group, me, 0, id)[1]
    if entry then
        local crashes = tonumber(redis.call('HGET', crash_counts, group .. ' ' .. id)) or 0
        taken[#taken + 1] = {{id, entry[2], owner == '{RELEASED}' and 1 or 0, crashes}}
    else
        redis.call('XACK', stream, group, id)
    end
end

for _, flat in ipairs(consumers) do
    local consumer = as_table(flat)
    local lease = lease_of(consumer.name)
    if consumer.pending == 0 then
        -- Deleting a consumer discards its claims, and ours may have gained some in this loop.
        if lease and consumer.name ~= me and consumer.idle > tonumber(ARGV[6]) then
            redis.call('XGROUP', 'DELCONSUMER', stream, group, consumer.name)
        end
    elseif #taken < limit then
        local expired = redis.call('XPENDING', stream, group, 'IDLE', lease or foreign_lease,
            '-', '+', limit - #taken + reservations, consumer.name)
        for _, pending in ipairs(expired) do
            if #taken < limit then take(pending[1], consumer.name) end
        end
    end
end
return {{#redis.call('XINFO', 'GROUPS', stream), taken}}
"""

# Acts on those entries that the consumer still holds, and returns their ids.
# ARGV: group, consumer, action, its argument, then the ids.
SETTLE = f"""{_HELPERS}
local group, me, action, argument = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local held = {{}}
for _, pending in ipairs(redis.call('XPENDING', stream, group, '-', '+', 1000000, me)) do
    held[pending[1]] = true
end

local groups = redis.call('XINFO', 'GROUPS', stream)
local function is_done_for_all(id)
    if #groups == 1 then return true end
    for _, flat in ipairs(groups) do
        local other = as_table(flat)
        if is_after(id, other['last-delivered-id'])
            or redis.call('XPENDING', stream, other.name, id, id, 1)[1] then
            return false
        end
    end
    return true
end

local has_crashes = redis.call('EXISTS', crash_counts) == 1
local ours = {{}}
for i = 5, #ARGV do
    local id = ARGV[i]
    if held[id] then
        ours[#ours + 1] = id
        if action == 'ack' then
            if has_crashes then redis.call('HDEL', crash_counts, group .. ' ' .. id) end
        elseif action == 'release' then
            -- It is made to look abandoned, so that PHP workers take it too.
            redis.call('XCLAIM', stream, group, '{RELEASED}', 0, id,
                'IDLE', argument, 'JUSTID')
        elseif action == 'renew' then
            redis.call('XCLAIM', stream, group, me, 0, id, 'JUSTID')
        else
            call_unless_full('HSET', crash_counts, group .. ' ' .. id, argument)
        end
    end
end
if action ~= 'ack' then return ours end

for first = 1, #ours, 1000 do
    local last, done = math.min(first + 999, #ours), {{}}
    redis.call('XACK', stream, group, unpack(ours, first, last))
    for i = first, last do
        if argument == '1' and is_done_for_all(ours[i]) then done[#done + 1] = ours[i] end
    end
    if done[1] then redis.call('XDEL', stream, unpack(done)) end
end
return {{}}
"""

# ARGV: group, lease of foreign consumers, milliseconds, then entries' ids or delayed messages.
# Returns the end of the reservation, and {position among those, name in the set} for each one won.
RESERVE = f"""{_NOW}{_HELPERS}
local group_name, foreign_lease, now = ARGV[1], tonumber(ARGV[2]), now_ms()
local ends_at = string.format('%d', now + ARGV[3])
-- A full server lets a script go on once it has written, so removing works there too.
redis.call('ZREMRANGEBYSCORE', reserved, '-inf', string.format('%d', now))

local last_read = '0-0'
if redis.call('EXISTS', stream) == 1 then
    for _, flat in ipairs(redis.call('XINFO', 'GROUPS', stream)) do
        local group = as_table(flat)
        if group.name == group_name then last_read = group['last-delivered-id'] end
    end
end

local function is_waiting(id)
    if not redis.call('XRANGE', stream, id, id)[1] then return false end
    if is_after(id, last_read) then return true end
    local claim = redis.call('XPENDING', stream, group_name, id, id, 1)[1]
    return claim and claim[3] >= (lease_of(claim[2]) or foreign_lease)
end

local won = {{}}
for i = 4, #ARGV do
    local name, is_there = ARGV[i], false
    if string.match(name, '^%d+%-%d+$') then
        is_there = is_waiting(name)
    else
        name, is_there = redis.sha1hex(name), redis.call('ZSCORE', delayed, name)
    end
    if is_there and redis.call('ZADD', reserved, 'NX', ends_at, name) == 1 then
        won[#won + 1] = {{i - 4, name}}
    end
end
return {{ends_at, won}}
"""

# ARGV: the name and the end of each reservation. One with another end is somebody else's by now.
UNRESERVE = f"""{_HELPERS}
for i = 1, #ARGV, 2 do
    if tonumber(redis.call('ZSCORE', reserved, ARGV[i])) == tonumber(ARGV[i + 1]) then
        redis.call('ZREM', reserved, ARGV[i])
    end
end
"""

# ARGV: an id, and a limit. Returns the stream's length, and how many entries go up to that id.
COUNT = """
local read = redis.call('XRANGE', KEYS[1], '-', ARGV[1], 'COUNT', ARGV[2])
return {redis.call('XLEN', KEYS[1]), #read}
"""

# ARGV: a name. Returns whether database 0 has a stream of that name, as far as we may look.
HAS_STREAM_IN_DATABASE_0 = """
if redis.pcall('SELECT', 0).err then return false end
return redis.pcall('TYPE', ARGV[1]).ok == 'stream'
"""

# ARGV: group. Returns whether the stream has entries that were read, and that nobody holds or
# has deleted. With other groups or other programs' consumers that is normal, and not looked for.
HAS_STRANDED_ENTRIES = f"""{_HELPERS}
local groups = redis.call('XINFO', 'GROUPS', stream)
local consumers = redis.call('XINFO', 'CONSUMERS', stream, ARGV[1])
if #groups > 1 then return false end
for _, flat in ipairs(consumers) do
    if not lease_of(as_table(flat).name) then return false end
end
local last_read = as_table(groups[1])['last-delivered-id']
for _, entry in ipairs(redis.call('XRANGE', stream, '-', last_read, 'COUNT', 10)) do
    if not redis.call('XPENDING', stream, ARGV[1], entry[1], entry[1], 1)[1] then return true end
end
return false
"""
