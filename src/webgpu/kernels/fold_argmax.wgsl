// A state is a value's rank (xy) and its index (zw). See rows.wgsl.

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
  best = merge(best, State(i64_from_$rank_type(rank_of_$input_type(quad[$element])),
                           add_i64(first, Int64($element * run.spacing.y, 0u))));
#end
  return best;
}
#end

#if finishes
fn finish(state: State, at: Place) { put_output(at, state.zw); }
#end
