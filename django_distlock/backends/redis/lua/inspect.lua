-- KEYS has each lock, then its queue; or one lock alone.
-- ARGV[1] is how many waiters' labels to add to each state.

-- include common.lua

-- For when the queue is out of reach: the hash names the waiters too, though not in order.
-- Of its other fields, only the holder's label could pass for a waiter's entry.
local function waiter_ids(lock)
  local ids = {}
  for _, field in ipairs(call('HKEYS', lock)) do
    if field ~= 'label' then ids[#ids + 1] = field end
  end
  return ids
end

local function live_waiters(lock, queue)
  local count, labels = 0, {}
  local ids = within_reach(lock, queue) and call('ZRANGE', queue, '0', '-1') or waiter_ids(lock)
  for _, id in ipairs(ids) do
    local expires, label = string.match(call('HGET', lock, id) or '', '^(%d+) %S+ (.*)$')
    if expires and tonumber(expires) > now then
      count = count + 1
      if count <= tonumber(ARGV[1]) then labels[count] = label end
    end
  end
  return count, labels
end

local states = {}
for i = 1, #KEYS, 2 do
  local held = call('HMGET', KEYS[i], 'claim', 'label', 'token', 'granted', 'expires', 'revoked')
  if held[1] and tonumber(held[5]) > now then
    local count, labels = live_waiters(KEYS[i], KEYS[i + 1] or KEYS[i] .. ':line')
    states[#states + 1] = {held[2], held[1], tonumber(held[3]), now - held[4], held[5] - now,
      count, tonumber(held[6]), unpack(labels)}
  end
end
return states
