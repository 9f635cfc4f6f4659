// Sum, product, maximum or minimum, in float32 or int64. See rows.wgsl.

fn state_from_f32(value: f32) -> State { return State(bitcast<u32>(value), 0u, 0u, 0u); }
fn state_from_i64(value: Int64) -> State { return State(value, 0u, 0u); }
fn f32_from_state(state: State) -> f32 { return from_bits(state.x); }
fn i64_from_state(state: State) -> Int64 { return state.xy; }

fn empty_state() -> State { return State(args.identity_low, args.identity_high, 0u, 0u); }

fn merge(a: State, b: State) -> State {
  return state_from_$total(${combine}_$total(${total}_from_state(a), ${total}_from_state(b)));
}

#if absorbs
fn absorb(state: State, run: Run) -> State {
  let quad = read_input(run);
#for element in 4
  let part$element = select(empty_state(), state_from_$total(${total}_from_$input_type(quad[$element])),
                            present(run)[$element]);
#end
  return merge(state, merge(merge(part0, part1), merge(part2, part3)));
}
#end

#if finishes
fn finish(state: State, at: Place) {
  put_output(at, ${output_type}_from_$total(${total}_from_state(state)));
}
#end
