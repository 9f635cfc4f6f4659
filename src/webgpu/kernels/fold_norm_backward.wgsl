// A state is the sum of grad * weight, and that of its product with the normalized input. See
// rows.wgsl.

fn empty_state() -> State { return State(); }

fn plus(state: State, sums: vec2<f32>) -> State {
  return State(bitcast<vec2<u32>>(bitcast<vec2<f32>>(state.xy) + sums), 0u, 0u);
}

fn merge(a: State, b: State) -> State { return plus(a, bitcast<vec2<f32>>(b.xy)); }

#if merges
#else
fn weighted_grad(run: Run) -> vec4<f32> {
#if weighted
  return read_grad(run) * read_weight(run);
#else
  return read_grad(run);
#end
}

fn normalized(run: Run) -> vec4<f32> {
#if centered
  return ((read_input(run) - get_origin(run.at)) - get_rest(run.at)) * get_scale(run.at);
#else
  return read_input(run) * get_scale(run.at);
#end
}

fn absorb(state: State, run: Run) -> State {
  let grad = weighted_grad(run);
  return plus(state, vec2(sum_of(run, grad), sum_of(run, grad * normalized(run))));
}
#end

#if rewrites
fn rewrite(state: State, run: Run) {
  let means = bitcast<vec2<f32>>(state.xy) * from_bits(args.per_element);
  var grad = weighted_grad(run);
#if centered
  grad -= means.x;
#end
  write_output(run, get_scale(run.at) * (grad - normalized(run) * means.y));
}
#end
