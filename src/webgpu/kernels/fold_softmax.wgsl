// A state is the largest value so far, and the sum of exp(x - largest). See rows.wgsl.

fn state_of(largest: f32, sum: f32) -> State {
  return State(bitcast<u32>(largest), bitcast<u32>(sum), 0u, 0u);
}

// The lowest finite value: from minus infinity, a masked element would give NaN.
fn empty_state() -> State { return state_of(-0x1.fffffep127f, 0.0); }

fn sum_below(state: State, largest: f32) -> f32 {
  return from_bits(state.y) * exp2((from_bits(state.x) - largest) * LOG2_E);
}

fn merge(a: State, b: State) -> State {
  let largest = max(from_bits(a.x), from_bits(b.x));
  return state_of(largest, sum_below(a, largest) + sum_below(b, largest));
}

#if absorbs
fn absorb(state: State, run: Run) -> State {
  let x = read_input(run);
  let largest = max(from_bits(state.x), max(max(x.x, x.y), max(x.z, x.w)));
  return state_of(largest, sum_below(state, largest) + sum_of(run, exp2((x - largest) * LOG2_E)));
}
#end

#if rewrites
fn rewrite(state: State, run: Run) {
  let shifted = read_input(run) - from_bits(state.x);
  // Only a row that is all masked sums to 0.
  let sum = select(from_bits(state.y), from_bits(NAN_BITS), state.y == 0u);
#if log
  write_output(run, shifted - log_f32(sum));
#else
  write_output(run, exp2(shifted * LOG2_E) * divide_f32(1.0, sum));
#end
}
#end
