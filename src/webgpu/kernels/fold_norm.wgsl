// A state is a count, a mean as `origin + rest`, and the sum of the squared distances from that
// mean. Unless `centered`, it is that sum alone. See rows.wgsl.
//
// One number for the mean would round away the spread of large, close values. The origin is an
// element or 0, and never a rounded sum, whose error a driver may simplify to nothing.

fn state_of(count: f32, origin: f32, rest: f32, squares: f32) -> State {
  return bitcast<State>(vec4(count, origin, rest, squares));
}

fn empty_state() -> State { return State(); }

fn merge(first: State, second: State) -> State {
  let a = bitcast<vec4<f32>>(first);
  let b = bitcast<vec4<f32>>(second);
#if centered
  // Chan's update, about whichever origin is nearer to the new mean.
  let count = a.x + b.x;
  let gap = (b.y - a.y) + (b.z - a.z);
  let steps = gap * (vec2(b.x, a.x) / max(count, 1.0));
  let from_a = vec2(a.y, a.z + steps.x);
  let from_b = vec2(b.y, b.z - steps.y);
  let keeps_a = b.x == 0.0 || (a.x != 0.0 && abs(from_a.y) <= abs(from_b.y));
  let mean = select(from_b, from_a, keeps_a);
  return state_of(count, mean.x, mean.y, a.w + b.w + steps.x * a.x * gap);
#else
  return state_of(0.0, 0.0, 0.0, a.w + b.w);
#end
}

#if absorbs
fn absorb(state: State, run: Run) -> State {
  let x = read_input(run);
  let count = f32(run.count);
#if centered
  let rest = sum_of(run, x - x.x) / count;
  let offset = (x - x.x) - rest;
  return merge(state, state_of(count, x.x, rest, sum_of(run, offset * offset)));
#else
  return merge(state, state_of(count, 0.0, 0.0, sum_of(run, x * x)));
#end
}
#end

#if rewrites
fn rewrite(state: State, run: Run) {
  let origin = from_bits(state.y);
  let rest = from_bits(state.z);
  let scale = inverseSqrt(from_bits(state.w) * from_bits(args.per_element) + from_bits(args.eps));
#if centered
  var result = ((read_input(run) - origin) - rest) * scale;
#else
  var result = read_input(run) * scale;
#end
#if weighted
  result *= read_weight(run);
#end
#if biased
  result += read_bias(run);
#end
  write_output(run, result);
#if has_statistics
  if (run.at[0].y | args.origin_low | args.origin_high) == 0u {
    put_origin(run.at, origin);
    put_scale(run.at, scale);
    put_rest(run.at, rest);
  }
#end
}
#end
