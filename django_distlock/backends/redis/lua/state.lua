-- Included after common.lua. The script's last key is a hash that never expires, so a server that
-- lacks it is new or has lost its data:
--   empty_since  when the server was found so. While it is set, the server grants nothing.
--   was_used     set if this is known not to be a first start
--   remembered   set once the ledger has a note that the server is in use
-- Only Redlock needs the other fields:
--   counter      the source of tokens
--   run_id       Redis's own, which shows a restart even if a snapshot was loaded
--   founders     each server's empty_since at the quorum's first start
local state_key = KEYS[#KEYS]
local info = string.find(state_key, ':redlock$') and redis.pcall('INFO', 'server') -- an ACL may forbid it
local run_id = type(info) == 'string' and string.match(info, 'run_id:(%x+)') or ''
local state = call('HMGET', state_key,
  'run_id', 'counter', 'empty_since', 'was_used', 'founders', 'remembered')
if not state[1] or (run_id ~= '' and state[1] ~= run_id) then
  state[3], state[4] = now_text, state[1] and '1' or '0'
  call('HSET', state_key, 'run_id', run_id, 'empty_since', state[3], 'was_used', state[4])
end
local counter, empty_since = tonumber(state[2]) or 0, tonumber(state[3])

local function raise_counter(token)
  if token > counter then
    counter = token
    call('HSET', state_key, 'counter', format('%d', counter))
  end
end

-- Stores the claim of a holder that this server may have forgotten.
local function put_back(lock, id, lease, label, token, age)
  call('HSET', lock, 'claim', id, 'label', label, 'token', token, 'revoked', '0',
    'granted', format('%d', now - age), 'expires', format('%d', now + lease))
  keep_until(lock, now + lease, true)
end

local function describe_state()
  return {counter, empty_since or 0, now - (empty_since or now), tonumber(state[4]) or 0,
    state[5] or '', run_id, tonumber(state[6]) or 0}
end
