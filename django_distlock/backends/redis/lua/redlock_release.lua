-- release.lua, for good. Given the number of a vote as ARGV[2], it gives back only that vote: the
-- request may arrive late, when the claim has won a later one.

local function release()
-- include release.lua
end

local before = redis.call('HMGET', KEYS[1], 'vote', 'confirmed')
if ARGV[2] and ARGV[2] ~= before[1] then return 0 end
if before[2] == ARGV[1] then
  redis.call('HDEL', KEYS[1], 'confirmed')
  -- So that a renewal that arrives late does not put the claim back.
  if not ARGV[2] then redis.call('HSET', KEYS[1], 'banned', ARGV[1]) end
end
release()
local after = redis.call('HMGET', KEYS[1], 'claim', 'confirmed')
if after[1] and after[1] ~= after[2] then redis.call('HSET', KEYS[1], 'token', '0') end
return 0
