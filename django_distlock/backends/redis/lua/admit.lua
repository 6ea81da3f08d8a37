-- Returns the server's state. With arguments, it first acts on the loss of data at the time ARGV[1]:
-- it notes that this is no first start or, given a counter and the founders, lets the server grant.

-- include common.lua
-- include state.lua

if empty_since and ARGV[1] == state[3] then
  state[4] = '1'
  call('HSET', state_key, 'was_used', '1')
  if ARGV[2] then
    raise_counter(tonumber(ARGV[2]))
    -- Never below the clock, so that tokens go on rising even if every counter was lost. Founders
    -- are all given one reading of it, since unequal counters would put waiters out of order.
    if not string.find(ARGV[3], ARGV[1], 1, true) then raise_counter(now) end
    call('HSET', state_key, 'founders', ARGV[3])
    call('HDEL', state_key, 'empty_since')
    empty_since = nil
  end
end
return describe_state()
