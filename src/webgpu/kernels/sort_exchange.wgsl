// One step of the bitonic sort, between places that no tile holds together.

@compute @workgroup_size($threads)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(num_workgroups) count: vec3<u32>,
        @builtin(local_invocation_index) thread: u32) {
  let index = workgroup_index(id, count) * $threads + thread;
  if index >= args.items { return; }
  let at = unravel(index);
  let lower = Entry(get_lower_keys(at), get_lower_positions(at));
  let upper = Entry(get_upper_keys(at), get_upper_positions(at));
  if goes_before(upper, lower) {
    put_lower_keys(at, upper.key);
    put_lower_positions(at, upper.position);
    put_upper_keys(at, lower.key);
    put_upper_positions(at, lower.position);
  }
}
