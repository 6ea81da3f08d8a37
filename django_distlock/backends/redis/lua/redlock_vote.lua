-- claim.lua, on a server that may vote. Returns the server's state, that script's reply, and the
-- last claim that was confirmed. The counter numbers each vote. The token is 0 until the write-back.

-- include common.lua
-- include state.lua

local function claim()
-- include claim.lua
end

if empty_since then return {describe_state(), 0, ''} end
raise_counter(counter + 1)
local reply = claim()
if type(reply) == 'number' then call('HSET', KEYS[1], 'vote', format('%d', counter), 'token', '0') end
return {describe_state(), reply, call('HGET', KEYS[1], 'confirmed') or ''}
