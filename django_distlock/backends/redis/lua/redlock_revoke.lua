-- Also bans the claim ARGV[1] for ARGV[2] microseconds, so that no renewal puts it back.

-- include common.lua

call('HSET', KEYS[1], 'banned', ARGV[1])
keep_until(KEYS[1], now + ARGV[2], true)

-- include revoke.lua
