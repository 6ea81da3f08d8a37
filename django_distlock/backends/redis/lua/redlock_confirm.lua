-- Writes the token ARGV[2] back. Returns 1 if the claim ARGV[1] still has this server's vote.

-- include common.lua
-- include redlock_state.lua

raise_counter(tonumber(ARGV[2]))
if empty_since or not is_held(KEYS[1], ARGV[1]) then return 0 end
call('HSET', KEYS[1], 'confirmed', ARGV[1], 'token', ARGV[2])
return 1
