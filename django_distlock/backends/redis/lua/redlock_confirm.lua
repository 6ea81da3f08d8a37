-- Writes the token ARGV[2] back. Returns the number of the vote that the claim ARGV[1] has, or 0.

-- include common.lua
-- include state.lua

raise_counter(tonumber(ARGV[2]))
if empty_since then call('HSET', state_key, 'was_used', '1') end
if empty_since or not is_held(KEYS[1], ARGV[1]) then return 0 end
call('HSET', KEYS[1], 'confirmed', ARGV[1], 'token', ARGV[2])
return tonumber(call('HGET', KEYS[1], 'vote')) or 0
