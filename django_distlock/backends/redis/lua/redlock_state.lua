-- Included by Redlock's scripts, after common.lua. Their last key is a hash that never expires:
--   counter      the source of tokens
--   run_id       Redis's own, which shows a restart even if a snapshot was loaded
--   empty_since  when the server was found to have lost data. While it is set, it has no vote.
--   was_used     set if this is known not to be the quorum's first start
--   founders     each server's empty_since at that first start
local state_key = KEYS[#KEYS]
local info = redis.pcall('INFO', 'server') -- an ACL may forbid it
local run_id = type(info) == 'string' and string.match(info, 'run_id:(%x+)') or ''
local state = call('HMGET', state_key, 'run_id', 'counter', 'empty_since', 'was_used', 'founders')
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

local function describe_state()
  return {counter, empty_since or 0, now - (empty_since or now), tonumber(state[4]) or 0,
    state[5] or '', run_id}
end
