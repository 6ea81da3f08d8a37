-- include common.lua

return is_held(KEYS[1], ARGV[1]) and 1 or 0
