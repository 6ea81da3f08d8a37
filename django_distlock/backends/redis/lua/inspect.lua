-- KEYS has each lock, then its queue.

-- include common.lua

local function live_waiters(lock, queue)
  local count = 0
  for _, id in ipairs(call('ZRANGE', queue, '0', '-1')) do
    local expires = string.match(call('HGET', lock, id) or '', '^%d+')
    if expires and tonumber(expires) > now then count = count + 1 end
  end
  return count
end

local states = {}
for i = 1, #KEYS, 2 do
  local held = call('HMGET', KEYS[i], 'claim', 'label', 'token', 'granted', 'expires', 'revoked')
  if held[1] and tonumber(held[5]) > now then
    states[#states + 1] = {held[2], held[1], tonumber(held[3]), now - held[4], held[5] - now,
      live_waiters(KEYS[i], KEYS[i + 1]), tonumber(held[6])}
  end
end
return states
