// `rounds` times 256 multiply-adds per thread, in 16 independent chains, on no memory.

fn run_place(at: Place) {
  let index = at[0].x;
  let factor = 1.0 / f32(index + 2u);
#for chain in 4
  var chain$chain = vec4(0.1, 0.2, 0.3, 0.4) + $chain * factor;
#end
  for (var turn = 0u; turn < args.rounds; turn++) {
#for repeat in 16
#for chain in 4
    chain$chain = chain$chain * factor + 0.5;
#end
#end
  }
  store_sink(index, dot(chain0 + chain1, chain2 + chain3));
}
