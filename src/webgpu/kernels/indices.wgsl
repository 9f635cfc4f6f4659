// Reads `indices`, which point along the middle axis of the `table`. A launch binds `window_size`
// rows of that table, from `window` on, and leaves the other indices to other launches.

const NOT_HERE = 0xffffffffu;

// The row within the window that the index at `at` names, or NOT_HERE.
fn row_in_window(at: Place) -> u32 {
  let index = i64_from_$index_type(get_indices(at));
  let extent = Int64(args.extent_low, args.extent_high);
  if index.y >= SIGN_BIT || !less_i64(index, extent) {
    report(index, extent);
    return NOT_HERE;
  }
  if args.is_one_row != 0u { return 0u; }
  let row = subtract_i64(index, Int64(args.window_low, args.window_high));
  return select(NOT_HERE, row.x, row.y == 0u && row.x < args.window_size);
}

fn on_row(at: Place, row: u32) -> Place {
  var place = at;
  place[0].y = row;
  return place;
}
