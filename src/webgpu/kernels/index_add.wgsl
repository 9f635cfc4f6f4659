// One thread makes all the additions to an element of the table, in the order of the indices. So
// the sums need no atomics, and are those of a serial loop.

#if sorted
// The indices are sorted, and `positions` says where each came from. There is a thread for each,
// and that of the first of equal ones adds for them all.
fn run_place(first: Place) {
  let row = row_in_window(first);
  var j = first[0].y;
  if row == NOT_HERE { return; }
  if j != 0u && row_in_window(on_row(first, j - 1u)) == row { return; }
  var sum = get_table(on_row(first, row));
  for (; j < args.index_count; j++) {
    let at = on_row(first, j);
    if row_in_window(at) != row { break; }
    sum = add_$value_type(sum, get_selected(on_row(at, u32(get_positions(at)))));
  }
  put_table(on_row(first, row), sum);
}
#else
// There is a thread for each line.
fn run_place(first: Place) {
  for (var j = 0u; j < args.index_count; j++) {
    let at = on_row(first, j);
    let row = row_in_window(at);
    if row != NOT_HERE {
      put_table(on_row(at, row), add_$value_type(get_table(on_row(at, row)), get_selected(at)));
    }
  }
}
#end
