// A state is a value's rank (xy) and its index (zw). See rows.wgsl.

// Ranks order as the values do, with NaN above everything and the two zeros equal.
fn rank_of_f32(x: f32) -> Int64 {
  let size = i32(magnitude_bits(x));
  return i64_from_i32(select(select(size, -size, sign_bit(x) != 0u), 0x7fffffff, is_nan(x)));
}
fn rank_of_i32(x: i32) -> Int64 { return i64_from_i32(x); }
fn rank_of_i64(x: Int64) -> Int64 { return x; }

fn empty_state() -> State { return State(LOWEST_I64, HIGHEST_I64); }

fn merge(a: State, b: State) -> State {
  return select(a, b, select(less_i64(a.xy, b.xy), less_i64(b.zw, a.zw), equal_i64(a.xy, b.xy)));
}

#if absorbs
// An absent element repeats the last one at a later index, so it never wins.
fn absorb(state: State, run: Run) -> State {
  let quad = read_input(run);
  let first = add_i64(Int64(args.origin_low, args.origin_high), Int64(run.at[0].y, 0u));
  var best = state;
#for element in 4
  best = merge(best, State(rank_of_$input_type(quad[$element]),
                           add_i64(first, Int64($element * run.spacing.y, 0u))));
#end
  return best;
}
#end

#if finishes
fn finish(state: State, at: Place) { put_output(at, state.zw); }
#end
