-- Returns the token or, as one line: the last token, the claim in the way, its time left, the
-- waiters ahead and that claim's label.

-- include common.lua

local lock, queue = KEYS[1], KEYS[2] or KEYS[1] .. ':line'
local id, label, expires, wakeup_key = ARGV[1], ARGV[2], now + ARGV[3], ARGV[4]

local held = call('HMGET', lock, 'claim', 'label', 'token', 'expires', 'revoked', 'arrivals')
local rival, rival_label, rival_expires = held[1], held[2], tonumber(held[4]) or 0
if rival_expires <= now then
  rival = nil
  if held[6] then
    rival, rival_label, rival_expires = first_waiter(lock, queue)
    if not rival or rival == id then leave(lock, queue, id) end
  end
elseif held[5] ~= '0' and rival == id then
  rival = '-'
end

if not rival or rival == id then
  local token = grant(lock, held[3], id, label, expires)
  keep_until(lock, expires, held[6] or held[1])
  return token
end

local ahead = 0
if wakeup_key ~= '' then
  call('HSET', lock, id, format('%d %s %s', expires, wakeup_key, label))
  local arrival = call('HINCRBY', lock, 'arrivals', '1')
  keep_until(lock, expires, true)
  if within_reach(lock, queue) then
    call('ZADD', queue, 'NX', ARGV[5] or arrival, id) -- Redlock gives every server the same place
    keep_until(queue, expires, true)
    ahead = call('ZRANK', queue, id)
  end
end
return {ok = format('%s %s %d %d %s',
  held[3] or '0', rival, rival_expires - now, ahead, rival_label)}
