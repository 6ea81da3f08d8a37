-- KEYS has each lock, then its line.
local states = {}
for i = 1, #KEYS, 2 do
  local held = call('HMGET', KEYS[i], 'claim', 'label', 'token', 'granted', 'expires', 'revoked')
  if held[1] and tonumber(held[5]) > now then
    states[#states + 1] = {held[2], held[1], tonumber(held[3]), now - held[4], held[5] - now,
      call('ZCARD', KEYS[i + 1]), tonumber(held[6])}
  end
end
return states
