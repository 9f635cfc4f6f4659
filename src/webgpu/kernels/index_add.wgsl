// Each element of the table has one owner, which scans the indices in order and adds what is its
// own. So the sums need no atomics, and are those of a serial loop. The grid is
// [outer, owner, inner], with a power of two of owners.

@compute @workgroup_size($threads)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(num_workgroups) count: vec3<u32>,
        @builtin(local_invocation_index) thread: u32) {
  let index = workgroup_index(id, count) * $threads + thread;
  if index >= args.items { return; }
  let owner = unravel(index);
  for (var j = 0u; j < args.index_count; j++) {
    let at = on_row(owner, j);
    let row = row_in_window(at);
    if row != NOT_HERE && (row & (args.grid[0].y - 1u)) == owner[0].y {
      put_table(on_row(at, row), add_$value_type(get_table(on_row(at, row)), get_selected(at)));
    }
  }
}
