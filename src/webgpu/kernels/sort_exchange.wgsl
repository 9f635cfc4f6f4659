// One step of the bitonic sort, between places that no tile holds together.

fn run_place(at: Place) {
  let lower = Entry(get_lower_keys(at), get_lower_positions(at));
  let upper = Entry(get_upper_keys(at), get_upper_positions(at));
  if goes_before(upper, lower) {
    put_lower_keys(at, upper.key);
    put_lower_positions(at, upper.position);
    put_upper_keys(at, lower.key);
    put_upper_positions(at, lower.position);
  }
}
