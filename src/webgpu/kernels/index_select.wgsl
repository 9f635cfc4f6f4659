// A thread copies one element, or four neighbours that share an index.

fn run_place(place: Place) {
  var at = place;
  at[0].x *= $width;
  let row = row_in_window(at);
  if row == NOT_HERE { return; }
#if wide
  let spacing = vec4(1u, 0u, 0u, 0u);
  write_selected(Run(at, spacing, 4u), read_table(Run(on_row(at, row), spacing, 4u)));
#else
  put_selected(at, get_table(on_row(at, row)));
#end
}
