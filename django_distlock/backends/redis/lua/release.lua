local lock, line, id = KEYS[1], KEYS[2], ARGV[1]

leave(lock, line, id) -- even a holder may be in line, if it was revoked before it heard
local held = call('HMGET', lock, 'claim', 'token', 'expires')
if held[1] == id then
  call('HDEL', lock, 'claim', 'label', 'granted', 'expires', 'revoked')
elseif (tonumber(held[3]) or 0) > now then
  return
end
hand_over(lock, line, held[2])
