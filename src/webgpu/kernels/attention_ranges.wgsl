// A thread checks and clips one sequence's range of keys, and writes its begin, its end and the
// sequence's `q_offset` as 32-bit numbers.

fn clamped(x: Int64, low: i32, high: i32) -> i32 {
  return i32_from_i64(minimum_i64(maximum_i64(x, i64_from_i32(low)), i64_from_i32(high)));
}

fn run_place(at: Place) {
  let keys = i32(args.keys);
  var range = vec4(0, keys, 0, 0);
#if kv_start_type
  let start = i64_from_$kv_start_type(get_kv_start(at));
  range.x = clamped(start, 0, keys);
  if !equal_i64(start, i64_from_i32(range.x)) { report(start, i64_from_i32(keys)); }
#end
#if kv_length_type
  let length = i64_from_$kv_length_type(get_kv_length(at));
  let clipped = clamped(length, 0, keys - range.x);
  range.y = range.x + clipped;
  if !equal_i64(length, i64_from_i32(clipped)) {
    report(add_i64(length, i64_from_i32(range.x - 1)), i64_from_i32(keys));
  }
#end
#if q_offset_type
  // Beyond these, an offset shows all keys or none.
  range.z = clamped(i64_from_$q_offset_type(get_q_offset(at)), -(1 << 30u), 1 << 30u);
#end
  write_ranges(Run(at, vec4(1u, 0u, 0u, 0u), 4u), range);
}
