// A state is a count, a mean, and the sum of the squared distances from that mean. Unless
// `centered`, it is that sum alone. See rows.wgsl.

fn state_of(count: f32, mean: f32, squares: f32) -> State {
  return bitcast<State>(vec4(count, mean, squares, 0.0));
}

fn empty_state() -> State { return State(); }

fn merge(a: State, b: State) -> State {
#if centered
  // Chan's update, in which nothing cancels however far the mean is from 0. Counts order as their
  // bits do.
  let major = bitcast<vec4<f32>>(select(a, b, b.x > a.x));
  let minor = bitcast<vec4<f32>>(select(b, a, b.x > a.x));
  let count = major.x + minor.x;
  let gap = minor.y - major.y;
  let shift = gap * (minor.x / max(count, 1.0));
  return state_of(count, major.y + shift, major.z + minor.z + shift * major.x * gap);
#else
  return state_of(0.0, 0.0, from_bits(a.z) + from_bits(b.z));
#end
}

#if absorbs
fn absorb(state: State, run: Run) -> State {
  let x = read_input(run);
  let count = f32(run.count);
#if centered
  // Distances from one of the elements make the mean of a constant row exact.
  let mean = x.x + sum_of(run, x - x.x) / count;
#else
  let mean = 0.0;
#end
  return merge(state, state_of(count, mean, sum_of(run, (x - mean) * (x - mean))));
}
#end

#if rewrites
fn rewrite(state: State, run: Run) {
  let mean = from_bits(state.y);
  let scale = inverseSqrt(from_bits(state.z) * from_bits(args.per_element) + from_bits(args.eps));
  var result = (read_input(run) - mean) * scale;
#if weighted
  result *= read_weight(run);
#end
#if biased
  result += read_bias(run);
#end
  write_output(run, result);
#if has_statistics
  if (run.at[0].y | args.origin_low | args.origin_high) == 0u {
    put_mean(run.at, mean);
    put_scale(run.at, scale);
  }
#end
}
#end
