// Running sums or products along the middle axis of [outer, extent, inner], one chunk at a time.
// Each lane takes `span` neighbouring elements. Unless the launch `writes` the chunk's results, it
// saves the chunk's total.

alias Value = Value_$value;

var<workgroup> lane_totals: array<Value, $threads>;

fn identity() -> Value { return ${value}_from_i32($identity); }
fn combine(earlier: Value, later: Value) -> Value { return ${combine}_$value(earlier, later); }

fn run_at(chunk: Place, position: u32, end: u32) -> Run {
  var at = chunk;
  at[0].y = position;
  return Run(at, vec4(0u, 1u, 0u, 0u), min(end - position, 4u));
}

// The run's running totals. The last of them fills the rest of the quad.
fn scan_run(run: Run) -> Quad_$value {
  var quad = read_input(run);
#for element in 1 2 3
  quad[$element] = combine(quad[$element - 1], select(identity(), quad[$element], $element < run.count));
#end
  return quad;
}

// Leaves each lane's running total in `lane_totals`.
fn scan_lanes(own: Value, thread: u32, lane: u32) {
  var total = own;
  lane_totals[thread] = total;
  for (var distance = 1u; distance < (1u << args.lane_bits); distance <<= 1u) {
    workgroupBarrier();
    if lane >= distance { total = combine(lane_totals[thread - (distance << args.lane_shift)], total); }
    workgroupBarrier();
    lane_totals[thread] = total;
  }
  workgroupBarrier();
}

fn run_lane(item: u32, thread: u32, lane: u32) {
  let chunk = unravel(item);
  let first = chunk[0].y * args.chunk + lane * args.span;
  var end = min(first + args.span, min(args.extent, (chunk[0].y + 1u) * args.chunk));
  // A thread with no item stays for the barriers.
  if item >= args.items { end = 0u; }

  var total = identity();
  for (var position = first; position < end; position += 4u) {
    total = combine(total, scan_run(run_at(chunk, position, end))[3]);
  }
  scan_lanes(total, thread, lane);
  if item >= args.items { return; }

#if writes
  var start = identity();
#if continues
  if chunk[0].y != 0u || args.is_first == 0u { start = get_earlier(chunk); }
#end
  if lane != 0u { start = combine(start, lane_totals[thread - (1u << args.lane_shift)]); }
  total = identity();
  for (var position = first; position < end; position += 4u) {
    let run = run_at(chunk, position, end);
    var quad = scan_run(run);
    let before = total;
    total = combine(total, quad[3]);
#for element in 4
    quad[$element] = combine(start, combine(before, quad[$element]));
#end
    write_output(run, quad);
  }
#else
  if lane + 1u == 1u << args.lane_bits { put_totals(chunk, lane_totals[thread]); }
#end
}
