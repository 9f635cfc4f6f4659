// A thread gathers what backward needs of one query. Its weights are exp(score - shift) times the
// inverse of their sum, and delta is sum(grad * output) - grad_lse.

fn run_place(at: Place) {
  let spacing = vec4(1u, 0u, 0u, 0u);
  var products = Quad_f32();
  for (var run = Run(at, spacing, 0u); run.at[0].x < args.width; run.at[0].x += 4u) {
    run.count = min(args.width - run.at[0].x, 4u);
    products += select(Quad_f32(), read_grad(run) * read_output(run),
                       vec4(0u, 1u, 2u, 3u) < vec4(run.count));
  }
  var delta = (products.x + products.y) + (products.z + products.w);
#if has_grad_lse
  delta -= get_grad_lse(at);
#end
  let statistics = read_statistics(Run(at, spacing, 2u));
  let shift = select(0.0, statistics.x, is_finite(statistics.x));
  let inverse = select(divide_f32(1.0, statistics.y), 0.0, magnitude_bits(statistics.y) == 0u);
  write_summaries(Run(at, spacing, 4u), Quad_f32(shift, inverse, delta, 0.0));
}
