// The entry point of a kernel that has a thread for each place of the grid.

@compute @workgroup_size($threads)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(num_workgroups) count: vec3<u32>,
        @builtin(local_invocation_index) thread: u32) {
  let index = workgroup_index(id, count) * $threads + thread;
  if index < args.items { run_place(unravel(index)); }
}
