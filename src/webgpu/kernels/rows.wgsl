// Folds the middle axis of [outer, extent, inner] into a State, one chunk of it at a time. `lanes`
// threads share a chunk and merge their states in a fixed tree, so the bits never vary.
//
// A fold_*.wgsl file supplies `empty_state`, `absorb`, `merge`, and `finish` or `rewrite`. A row of
// one chunk takes one launch. A longer one takes several, chosen by these switches:
//   from:  absorbs (elements)   merges (chunks' states)   or else the row's finished state
//   to:    saves (the state)    finishes (the result)     rewrites (the chunk's elements)

alias State = vec4<u32>;

var<workgroup> lane_states: array<State, $threads>;

fn whole_state_at(at: Place) -> Run { return Run(at, vec4<u32>(), 4u); }

// Which of a run's four elements exist.
fn present(run: Run) -> vec4<bool> { return vec4(0u, 1u, 2u, 3u) < vec4(run.count); }

// The sum of those that exist.
fn sum_of(run: Run, quad: vec4<f32>) -> f32 {
  let terms = select(vec4(0.0), quad, present(run));
  return (terms.x + terms.y) + (terms.z + terms.w);
}

// A lane's elements start at `first`, and come in runs that are `4 * lanes` apart.
struct Share {
  first: Place,
  end: u32,
}

// A packed run is four neighbours. Otherwise the lanes interleave, so that each load is coalesced.
fn share_of(chunk: Place, lane: u32) -> Share {
  var first = chunk;
  first[0].y = chunk[0].y * args.chunk + lane * select(1u, 4u, args.packed != 0u);
  return Share(first, min(args.extent, (chunk[0].y + 1u) * args.chunk));
}

fn run_count(share: Share) -> u32 {
  let left = share.end - min(share.end, share.first[0].y);
  return (left + (4u << args.lane_bits) - 1u) >> (args.lane_bits + 2u);
}

fn run_of(share: Share, index: u32) -> Run {
  let spacing_bits = select(args.lane_bits, 0u, args.packed != 0u);
  var at = share.first;
  at[0].y += index << (args.lane_bits + 2u);
  let count = ((share.end - at[0].y - 1u) >> spacing_bits) + 1u;
  return Run(at, vec4(0u, 1u << spacing_bits, 0u, 0u), min(count, 4u));
}

fn fold_share(share: Share) -> State {
  var state = empty_state();
  for (var index = 0u; index < run_count(share); index++) {
    var run = run_of(share, index);
#if absorbs
    state = absorb(state, run);
#end
#if merges
    for (; run.count != 0u; run.count--) {
      state = merge(state, bitcast<State>(read_states(whole_state_at(run.at))));
      run.at[0] += run.spacing;
    }
#end
  }
  return state;
}

// Gives every lane the merged state.
fn merge_lanes(own: State, thread: u32, lane: u32) -> State {
  if args.lane_bits == 0u { return own; }
  var state = own;
  lane_states[thread] = state;
  workgroupBarrier();
  for (var distance = 1u << (args.lane_bits - 1u); distance != 0u; distance >>= 1u) {
    if lane < distance {
      state = merge(state, lane_states[thread + (distance << args.lane_shift)]);
      lane_states[thread] = state;
    }
    workgroupBarrier();
  }
  return lane_states[thread - (lane << args.lane_shift)];
}

fn run_lane(item: u32, thread: u32, lane: u32) {
  let chunk = unravel(item);
  var share = share_of(chunk, lane);
  // A thread with no item stays for the barriers.
  if item >= args.items { share.end = 0u; }

#if folds
  let state = merge_lanes(fold_share(share), thread, lane);
#else
  let state = bitcast<State>(read_states(whole_state_at(chunk)));
#end
#if rewrites
  // Backwards, because the end of a long row is the part that is still in the cache.
  for (var left = run_count(share); left != 0u; left--) { rewrite(state, run_of(share, left - 1u)); }
#else
  if item >= args.items || lane != 0u { return; }
#if saves
  write_saved(whole_state_at(chunk), bitcast<vec4<i32>>(state));
#else
  finish(state, chunk);
#end
#end
}
