// A thread adds up one element's partial results, in order. Those of forward are `weighted`: each
// is the softmax over its own keys, and counts by their share of the whole sum.

fn of_split(at: Place, split: u32) -> Place {
  var place = at;
  place[1].y = split;
  return place;
}

#if weighted
fn statistics_of(at: Place, split: u32) -> vec2<f32> {
  var place = of_split(at, split);
  place[0].x = 0u;
  return read_partial_statistics(Run(place, vec4(1u, 0u, 0u, 0u), 2u)).xy;
}

fn share(statistics: vec2<f32>, largest: f32) -> f32 {
  return select(statistics.y * exp_f32(statistics.x - largest), 0.0,
                magnitude_bits(statistics.y) == 0u);
}
#end

fn run_place(at: Place) {
  var sum = 0.0;
#if weighted
  var largest = statistics_of(at, 0u).x;
  for (var split = 1u; split < args.splits; split++) {
    largest = max(largest, statistics_of(at, split).x);
  }
  var total = 0.0;
  for (var split = 0u; split < args.splits; split++) {
    total += share(statistics_of(at, split), largest);
  }
  for (var split = 0u; split < args.splits && magnitude_bits(total) != 0u; split++) {
    let weight = divide_f32(share(statistics_of(at, split), largest), total);
    sum += weight * get_partials(of_split(at, split));
  }
#if has_statistics
  if at[0].x == 0u {
    write_statistics(Run(at, vec4(1u, 0u, 0u, 0u), 2u), Quad_f32(largest, total, 0.0, 0.0));
  }
#end
#else
  for (var split = 0u; split < args.splits; split++) { sum += get_partials(of_split(at, split)); }
#end
  put_result(at, sum);
}
