// Makes values into keys that ascend as the result is to, or sorted positions into indices.

fn run_place(at: Place) {
#if makes_keys
  let rank = rank_of_$value(get_given(at));
  put_made(at, select(rank, ~rank, args.descending != 0u));
#else
  put_made(at, Int64(bitcast<u32>(get_given(at)), 0u));
#end
}
