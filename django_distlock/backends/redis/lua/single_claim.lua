-- claim.lua, on a server that keeps the locks alone. Returns nil if the caller must see to the
-- server's state first. The last argument is not empty if it has. On a cluster, the state's key
-- comes before that, since a script that declared it could not run while the slot migrates.

-- include common.lua

local is_checked = table.remove(ARGV) ~= ''
local state_key = KEYS[3] or table.remove(ARGV)
if redis.pcall('HGET', state_key, 'remembered') ~= '1' then
  if not is_checked then return false end
  if within_reach(KEYS[1], state_key) then
    local state = call('HMGET', state_key, 'run_id', 'empty_since')
    if not state[1] or state[2] then return false end
  end
end

-- include claim.lua
