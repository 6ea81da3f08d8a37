-- ARGV has an id, a lease, a label, a token and an age for each lock. Returns 1 for each that is held.

-- include common.lua
-- include state.lua

local function restore(lock, id, ...)
  -- Once the server grants again, another holder may have come and gone.
  if not empty_since then return 0 end
  if (tonumber(call('HGET', lock, 'expires')) or 0) > now and not is_held(lock, id) then return 0 end
  put_back(lock, id, ...)
  return 1
end

if empty_since then call('HSET', state_key, 'was_used', '1') end
local held = {}
for i = 1, #KEYS - 1 do held[i] = restore(KEYS[i], unpack(ARGV, 5 * i - 4, 5 * i)) end
return held
