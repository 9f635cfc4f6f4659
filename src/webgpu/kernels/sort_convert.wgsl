// Makes values into keys that ascend as the result is to, or sorted positions into indices.

@compute @workgroup_size($threads)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(num_workgroups) count: vec3<u32>,
        @builtin(local_invocation_index) thread: u32) {
  let index = workgroup_index(id, count) * $threads + thread;
  if index >= args.items { return; }
  let at = unravel(index);
#if makes_keys
  let rank = rank_of_$value(get_given(at));
  put_made(at, select(rank, ~rank, args.descending != 0u));
#else
  put_made(at, Int64(bitcast<u32>(get_given(at)), 0u));
#end
}
