-- ARGV has an id, a lease, a label, a token and an age for each lock. Returns a word for each.

-- include common.lua
-- include state.lua

local function renew(lock, id, lease, label, token, age)
  local held = call('HMGET', lock, 'claim', 'expires', 'confirmed', 'banned')
  if held[4] == id then return 'revoked' end
  local holder = (tonumber(held[2]) or 0) > now and held[1]
  -- A vote that is not confirmed gives way, or waiters could keep the holder off this server.
  if holder and holder ~= id and holder == held[3] then return 'taken' end
  raise_counter(tonumber(token))
  put_back(lock, id, lease, label, token, age)
  call('HSET', lock, 'confirmed', id)
  call('HDEL', lock, id, 'vote') -- its place in the queue, and a vote that could be given back
  return holder == id and 'kept' or empty_since and 'restored' or 'put back'
end

if empty_since then call('HSET', state_key, 'was_used', '1') end
local words = {}
for i = 1, #KEYS - 1 do words[i] = renew(KEYS[i], unpack(ARGV, 5 * i - 4, 5 * i)) end
return words
