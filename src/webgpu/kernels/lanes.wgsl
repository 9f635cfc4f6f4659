// The entry point of a kernel in which each item is shared by `1 << lane_bits` lanes, which sit
// `1 << lane_shift` threads apart in one workgroup.

@compute @workgroup_size($threads)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(num_workgroups) count: vec3<u32>,
        @builtin(local_invocation_index) thread: u32) {
  let lane = (thread >> args.lane_shift) & ((1u << args.lane_bits) - 1u);
  let seat = select(thread - (lane << args.lane_shift), thread >> args.lane_bits,
                    args.lane_shift == 0u);
  run_lane(workgroup_index(id, count) * (u32($threads) >> args.lane_bits) + seat, thread, lane);
}
