-- Goes in front of each script. Times are microseconds since 1970 on the server's clock.
-- A lock is a hash: claim, label, granted, expires and revoked for its holder, the last token,
-- and "<expires> <doorbell> <label>" under each waiter's id. Its line is a sorted set of ids.
-- It has the field "arrivals" whenever there may be waiters.
local call, format = redis.call, string.format
local clock = call('TIME')
local now = clock[1] * 1000000 + clock[2]
local now_text = format('%d', now)
if #now_text < 16 then -- %d is faster, but has 32 bits on Windows and on small machines
  format = function(pattern, ...) return string.format(pattern:gsub('%%d', '%%.0f'), ...) end
  now_text = format('%d', now)
end

-- A shared key may have to last longer for someone else.
local function keep(key, expires, shared)
  local needed = (expires - now) / 1000 + 1001
  if not shared or call('PTTL', key) < needed then call('PEXPIRE', key, format('%d', needed)) end
end

local function leave(lock, line, id)
  call('ZREM', line, id)
  call('HDEL', lock, id)
end

-- The first live waiter. Dead ones in front of it are removed.
local function first_waiter(lock, line)
  while true do
    local id = call('ZRANGE', line, '0', '0')[1]
    if not id then
      call('HDEL', lock, 'arrivals')
      return nil
    end
    local expires, doorbell, label = string.match(call('HGET', lock, id) or '', '^(%d+) (%S+) (.*)$')
    if expires and tonumber(expires) > now then return id, label, tonumber(expires), doorbell end
    leave(lock, line, id)
  end
end

local function grant(lock, last_token, id, label, expires)
  -- Seeded from the clock, so that tokens go on rising after the key is gone.
  local token = math.max((tonumber(last_token) or 0) + 1, now)
  call('HSET', lock, 'claim', id, 'label', label, 'token', format('%d', token),
    'granted', now_text, 'expires', format('%d', expires), 'revoked', '0')
  return token
end

local function hand_over(lock, line, last_token)
  local id, label, expires, doorbell = first_waiter(lock, line)
  if not id then return end
  leave(lock, line, id)
  -- It keeps its expiry as a waiter, which is what its own deadline was counted from.
  local token = grant(lock, last_token, id, label, expires)
  call('RPUSH', doorbell, format('%s %d', id, token))
  keep(doorbell, expires, true)
end

local function is_held(lock, id)
  local holder = call('HMGET', lock, 'claim', 'expires', 'revoked')
  return holder[1] == id and tonumber(holder[2]) > now and holder[3] == '0'
end
