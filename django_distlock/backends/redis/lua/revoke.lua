-- include common.lua

local held = call('HMGET', KEYS[1], 'claim', 'expires')
if held[1] ~= ARGV[1] or tonumber(held[2]) <= now then return 0 end
call('HSET', KEYS[1], 'revoked', '1')
return 1
