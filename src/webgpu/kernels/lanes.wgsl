// Each item of a launch is shared by `1 << lane_bits` lanes, which sit `1 << lane_shift` threads
// apart in one workgroup.

fn lane_of(thread: u32) -> u32 { return (thread >> args.lane_shift) & ((1u << args.lane_bits) - 1u); }

fn item_of(workgroup: u32, thread: u32) -> u32 {
  let seat = select(thread - (lane_of(thread) << args.lane_shift), thread >> args.lane_bits,
                    args.lane_shift == 0u);
  return workgroup * (u32($threads) >> args.lane_bits) + seat;
}
