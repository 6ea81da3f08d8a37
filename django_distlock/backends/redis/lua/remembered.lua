-- include common.lua
-- include state.lua

if not empty_since then call('HSET', state_key, 'remembered', '1') end
return 0
