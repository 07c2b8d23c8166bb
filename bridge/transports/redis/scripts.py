"""Lua for the steps that must be atomic. Receivers' scripts take the keys of `keys_of`."""

from bridge.transports.redis.layout import RELEASED

_NOW = """
local function now_ms()
    local time = redis.call('TIME')
    return time[1] * 1000 + math.floor(time[2] / 1000)
end
"""

_AS_TABLE = """
local function as_table(flat)
    local fields = {}
    for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
    return fields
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

# Moves due messages to the stream, and takes over released and expired entries.
# ARGV: group, consumer, limit, lease of foreign consumers, as_php.
# Returns the number of groups, and {id, fields, was it released, crashes} for each entry.
RECLAIM = f"""{_NOW}{_AS_TABLE}
local stream, group, me, limit = KEYS[1], ARGV[1], ARGV[2], tonumber(ARGV[3])
local consumers = redis.call('XINFO', 'CONSUMERS', stream, group)

local now = string.format('%d', now_ms())
for _, json in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', now, 'LIMIT', 0, 2000)) do
    local entry = ARGV[5] == '1' and 's:' .. #json .. ':"' .. json .. '";' or json
    -- A server that is full refuses this, and needs us to go on consuming.
    if redis.pcall('XADD', stream, '*', 'message', entry).err then break end
    redis.call('ZREM', KEYS[2], json)
end

local taken = {{}}
for _, flat in ipairs(consumers) do
    local consumer = as_table(flat)
    local released = consumer.name == '{RELEASED}'
    local lease = released and 0 or string.match(consumer.name, '^bridge%-(%d+)%-')
    if consumer.pending == 0 then
        if lease and consumer.idle > 60000 then
            redis.call('XGROUP', 'DELCONSUMER', stream, group, consumer.name)
        end
    elseif #taken < limit then
        local expired = redis.call('XPENDING', stream, group, 'IDLE', lease or ARGV[4],
            '-', '+', limit - #taken, consumer.name)
        for _, pending in ipairs(expired) do
            local id = pending[1]
            local entry = redis.call('XCLAIM', stream, group, me, 0, id)[1]
            if entry then
                local crashes = tonumber(redis.call('HGET', KEYS[3], group .. ' ' .. id)) or 0
                taken[#taken + 1] = {{id, entry[2], released and 1 or 0, crashes}}
            else
                redis.call('XACK', stream, group, id)
            end
        end
    end
end
return {{#redis.call('XINFO', 'GROUPS', stream), taken}}
"""

# Acts on those entries that the consumer still holds, and returns their ids.
# ARGV: group, consumer, action, its argument, then the ids.
SETTLE = f"""{_AS_TABLE}
local stream, group, me, action, argument = KEYS[1], ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local held = {{}}
for _, pending in ipairs(redis.call('XPENDING', stream, group, '-', '+', 1000000, me)) do
    held[pending[1]] = true
end

local function is_after(id, other)
    local time, sequence = string.match(id, '(%d+)-(%d+)')
    local other_time, other_sequence = string.match(other, '(%d+)-(%d+)')
    if time ~= other_time then return tonumber(time) > tonumber(other_time) end
    return tonumber(sequence) > tonumber(other_sequence)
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

local has_crashes = redis.call('EXISTS', KEYS[3]) == 1
local ours = {{}}
for i = 5, #ARGV do
    local id = ARGV[i]
    if held[id] then
        ours[#ours + 1] = id
        if action == 'ack' then
            if has_crashes then redis.call('HDEL', KEYS[3], group .. ' ' .. id) end
        elseif action == 'release' then
            -- It is made to look abandoned, so that PHP workers take it too.
            redis.call('XCLAIM', stream, group, '{RELEASED}', 0, id,
                'IDLE', argument, 'JUSTID')
        elseif action == 'renew' then
            redis.call('XCLAIM', stream, group, me, 0, id, 'JUSTID')
        else
            redis.pcall('HSET', KEYS[3], group .. ' ' .. id, argument)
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
