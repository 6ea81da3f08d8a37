-- claim.lua, on a server that may vote. Returns the server's state, that script's reply, and the
-- last claim that was confirmed.

-- include common.lua
-- include redlock_state.lua

local function claim()
-- include claim.lua
end

if empty_since then return {describe_state(), 0, ''} end
raise_counter(counter + 1)
return {describe_state(), claim(), call('HGET', KEYS[1], 'confirmed') or ''}
