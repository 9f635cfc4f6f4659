// Which of a launch's rows and steps of k belong to the batch entry `at[0].w`: all of them, unless
// the GEMM is grouped. A range is (first, one past the last).

#if grouped
fn group_range(at: Place) -> vec2<u32> {
  let group = args.first_group + at[0].w;
  let begin = select(load_ends(args.ends.offset + max(group, 1u) - 1u), 0, group == 0u);
  let origin = i32(args.grouped_origin);
  return vec2<u32>(max(vec2(begin, load_ends(args.ends.offset + group)), vec2(origin)) - origin);
}
#end

fn own_rows(at: Place) -> vec2<u32> {
#if groups_m
  return group_range(at);
#else
  return vec2(0u, ~0u);
#end
}

// Within the chunk `at[0].z`.
fn own_steps(at: Place) -> vec2<u32> {
  let first = at[0].z * args.chunk;
  let chunk = vec2(first, min(first + args.chunk, args.k));
#if groups_k
  let own = min(max(group_range(at), chunk.xx), chunk.yy);
  return vec2(own.x, max(own.x, own.y));
#else
  return chunk;
#end
}
