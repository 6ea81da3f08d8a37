-- Included by each script. Times are microseconds since 1970 on the server's clock.
-- A lock is a hash: claim, label, granted, expires and revoked for its holder, the last token,
-- and "<expires> <wakeup_key> <label>" under each waiter's id. Its queue is a sorted set of ids.
-- The hash has the field "arrivals" whenever there may be waiters.
local call, format = redis.call, string.format
local clock = call('TIME')
local now = clock[1] * 1000000 + clock[2]
local now_text = format('%d', now)
if #now_text < 16 then -- %d is faster, but has 32 bits on Windows and on small machines
  format = function(pattern, ...) return string.format(pattern:gsub('%%d', '%%.0f'), ...) end
  now_text = format('%d', now)
end

-- Makes a key last until `expires`. If other claims share it, its life is never shortened.
local function keep_until(key, expires, shared)
  local needed = (expires - now) / 1000 + 1001
  if not shared or call('PTTL', key) < needed then call('PEXPIRE', key, format('%d', needed)) end
end

-- Whether the script may use `key` as well as the lock. It always may, unless a slot is migrating.
-- On a cluster a script declares only the lock, so that it still runs during a migration. It must
-- then leave alone a key that this node lacks, since the other node may have it. Redis refuses
-- EXISTS on the two keys in just that case. A script with KEYS[2] has declared its queue.
local function within_reach(lock, key)
  return KEYS[2] or type(redis.pcall('EXISTS', lock, key)) == 'number'
end

local function leave(lock, queue, id)
  if within_reach(lock, queue) then call('ZREM', queue, id) end
  call('HDEL', lock, id)
end

-- The first live waiter. Dead ones in front of it are removed.
local function first_waiter(lock, queue)
  while within_reach(lock, queue) do
    local id = call('ZRANGE', queue, '0', '0')[1]
    if not id then
      call('HDEL', lock, 'arrivals')
      return nil
    end
    local expires, wakeup_key, label = string.match(call('HGET', lock, id) or '', '^(%d+) (%S+) (.*)$')
    if expires and tonumber(expires) > now then return id, label, tonumber(expires), wakeup_key end
    leave(lock, queue, id)
  end
end

local function grant(lock, last_token, id, label, expires)
  -- A token is never below the clock, so that tokens go on rising after the key is gone.
  local token = math.max((tonumber(last_token) or 0) + 1, now)
  call('HSET', lock, 'claim', id, 'label', label, 'token', format('%d', token),
    'granted', now_text, 'expires', format('%d', expires), 'revoked', '0')
  return token
end

local function hand_over(lock, queue, last_token)
  local id, label, expires, wakeup_key = first_waiter(lock, queue)
  if not id then return end
  leave(lock, queue, id)
  -- The new holder keeps the expiry that it had as a waiter, since it counts its deadline from that.
  local token = grant(lock, last_token, id, label, expires)
  if not within_reach(lock, wakeup_key) then return end -- the waiter finds out when it polls
  call('RPUSH', wakeup_key, format('%s %d', id, token))
  keep_until(wakeup_key, expires, true)
end

local function is_held(lock, id)
  local holder = call('HMGET', lock, 'claim', 'expires', 'revoked')
  return holder[1] == id and tonumber(holder[2]) > now and holder[3] == '0'
end
