local lock, line, id = KEYS[1], KEYS[2], ARGV[1]

local held = call('HMGET', lock, 'claim', 'token', 'expires')
if held[1] == id then
  call('HDEL', lock, 'claim', 'label', 'granted', 'expires', 'revoked')
else
  leave(lock, line, id)
  if (tonumber(held[3]) or 0) > now then return end
end
hand_over(lock, line, held[2])
