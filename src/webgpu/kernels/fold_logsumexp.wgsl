// A state is `sum * exp(top)`. The top stays finite, so that an infinity never meets its like in a
// subtraction. See rows.wgsl.

const LARGEST = 0x1.fffffep127f;

fn state_of(top: f32, sum: f32) -> State {
  return State(bitcast<u32>(top), bitcast<u32>(sum), 0u, 0u);
}

fn empty_state() -> State { return state_of(-LARGEST, 0.0); }

fn sum_below(state: State, top: f32) -> f32 {
  // Halved, so that the difference is finite.
  return from_bits(state.y) * exp2(max(0.5 * from_bits(state.x) - 0.5 * top, -100.0) * 2.0 * LOG2_E);
}

fn merge(a: State, b: State) -> State {
  let top = max(from_bits(a.x), from_bits(b.x));
  return state_of(top, sum_below(a, top) + sum_below(b, top));
}

#if absorbs
fn state_from(x: f32) -> State {
  if is_finite(x) { return state_of(x, 1.0); }
  if bitcast<u32>(x) == (SIGN_BIT | INFINITY_BITS) { return empty_state(); }
  return state_of(LARGEST, x);
}

fn absorb(state: State, run: Run) -> State {
  let quad = read_input(run);
#for element in 4
  let part$element = select(empty_state(), state_from(quad[$element]), present(run)[$element]);
#end
  return merge(state, merge(merge(part0, part1), merge(part2, part3)));
}
#end

#if finishes
fn finish(state: State, at: Place) {
  put_output(at, from_bits(state.x) + log_f32(from_bits(state.y)));
}
#end
