// `rounds` times 256 multiply-adds per thread, in 16 independent chains, on no memory.

@compute @workgroup_size($threads)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(num_workgroups) count: vec3<u32>,
        @builtin(local_invocation_index) thread: u32) {
  let index = workgroup_index(id, count) * $threads + thread;
  if index >= args.items { return; }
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
