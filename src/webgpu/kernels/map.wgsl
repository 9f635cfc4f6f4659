// A thread applies the program to `width` neighbours; with a sum over rows, in each of a band of
// rows; and if it `sums_columns`, at every `column_step` of its row.

fn run_place(place: Place) {
  var at = place;
  at[0].x *= $width;
#if sums
  let band = at;
  start_sums();
#if sums_columns
  for (; at[0].x < args.columns; at[0].x += args.column_step) { apply(at, Accumulator()); }
#else
  let end = min((band[0].y + 1u) * args.band_rows, args.rows);
  for (at[0].y = band[0].y * args.band_rows; at[0].y < end; at[0].y++) {
    apply(at, Accumulator());
  }
#end
  store_sums(band);
#else
  apply(at, Accumulator());
#end
}
