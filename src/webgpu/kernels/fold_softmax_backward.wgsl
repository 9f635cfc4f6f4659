// A state is the sum of grad * output, or of grad alone for a log-softmax. See rows.wgsl.

fn empty_state() -> State { return State(); }

fn plus(state: State, value: f32) -> State {
  return State(bitcast<u32>(from_bits(state.x) + value), 0u, 0u, 0u);
}

fn merge(a: State, b: State) -> State { return plus(a, from_bits(b.x)); }

#if absorbs
fn absorb(state: State, run: Run) -> State {
#if log
  return plus(state, sum_of(run, read_grad(run)));
#else
  return plus(state, sum_of(run, read_grad(run) * read_input(run)));
#end
}
#end

#if rewrites
fn rewrite(state: State, run: Run) {
#if log
  write_output(run, read_grad(run) - exp2(read_input(run) * LOG2_E) * from_bits(state.x));
#else
  write_output(run, read_input(run) * (read_grad(run) - from_bits(state.x)));
#end
}
#end
