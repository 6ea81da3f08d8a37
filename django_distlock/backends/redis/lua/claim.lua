-- Returns the token, or {last token, claim in the way, its label, its time left, waiters ahead}.
local lock, line = KEYS[1], KEYS[2]
local id, label, expires, doorbell = ARGV[1], ARGV[2], now + ARGV[3], ARGV[4]

local held = call('HMGET', lock, 'claim', 'label', 'token', 'expires', 'revoked')
local blocker, blocker_label, blocker_expires = held[1], held[2], tonumber(held[4]) or 0
if blocker_expires <= now then
  blocker, blocker_label, blocker_expires = first_waiter(lock, line)
  if blocker == id then leave(lock, line, id) end
elseif held[5] ~= '0' and blocker == id then
  blocker = ''
end

if not blocker or blocker == id then
  local token = grant(lock, held[3], id, label, expires)
  keep(lock, expires)
  return token
end

local ahead = 0
if doorbell ~= '' then
  call('HSET', lock, id, string.format('%.0f %s %s', expires, doorbell, label))
  call('ZADD', line, 'NX', call('HINCRBY', lock, 'arrivals', '1'), id)
  keep(lock, expires)
  keep(line, expires)
  ahead = call('ZRANK', line, id)
end
return {tonumber(held[3]) or 0, blocker, blocker_label, blocker_expires - now, ahead}
