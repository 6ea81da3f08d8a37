local lock, queue, id = KEYS[1], KEYS[2] or KEYS[1] .. ':line', ARGV[1]

local held = redis.call('HMGET', lock, 'claim', 'token', 'expires', 'arrivals')
local is_holder = held[1] == id
if is_holder then redis.call('HDEL', lock, 'claim', 'label', 'granted', 'expires', 'revoked') end
if not held[4] then return 0 end -- nobody waits, which is the usual case and needs no clock

-- include common.lua

leave(lock, queue, id) -- even a holder may be in the queue, if it was revoked before it heard
if is_holder or (tonumber(held[3]) or 0) <= now then hand_over(lock, queue, held[2]) end
return 0
