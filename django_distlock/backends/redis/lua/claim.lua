-- Returns the token or, as one line: the last token, the claim in the way, its time left, the
-- waiters ahead and that claim's label.
local lock, line = KEYS[1], KEYS[2]
local id, label, expires, doorbell = ARGV[1], ARGV[2], now + ARGV[3], ARGV[4]

local held = call('HMGET', lock, 'claim', 'label', 'token', 'expires', 'revoked', 'arrivals')
local blocker, blocker_label, blocker_expires = held[1], held[2], tonumber(held[4]) or 0
if blocker_expires <= now then
  blocker = nil
  if held[6] then blocker, blocker_label, blocker_expires = first_waiter(lock, line) end
  if blocker == id then leave(lock, line, id) end
elseif held[5] ~= '0' and blocker == id then
  blocker = '-'
end

if not blocker or blocker == id then
  local token = grant(lock, held[3], id, label, expires)
  keep(lock, expires, held[6] or held[1])
  return token
end

local ahead = 0
if doorbell ~= '' then
  call('HSET', lock, id, format('%d %s %s', expires, doorbell, label))
  call('ZADD', line, 'NX', call('HINCRBY', lock, 'arrivals', '1'), id)
  keep(lock, expires, true)
  keep(line, expires, true)
  ahead = call('ZRANK', line, id)
end
return {ok = format('%s %s %d %d %s',
  held[3] or '0', blocker, blocker_expires - now, ahead, blocker_label)}
