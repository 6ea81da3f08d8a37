-- ARGV has an id and a lease for each key. Returns the positions of the claims that are gone.

-- include common.lua

local gone = {}
for i, lock in ipairs(KEYS) do
  if is_held(lock, ARGV[2 * i - 1]) then
    local expires = now + ARGV[2 * i]
    keep_until(lock, expires, true) -- comes first: a full server lets a script finish once it has written
    call('HSET', lock, 'expires', format('%d', expires))
  else
    gone[#gone + 1] = i - 1
  end
end
return gone
