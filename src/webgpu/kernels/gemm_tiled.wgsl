// A workgroup multiplies one tile_m x tile_n tile, tile_k steps at a time, through workgroup
// memory. A thread owns quads_m x quads_n blocks of 4 x 4 results, spread evenly over the tile.
//
// The axes are [batch..., chunk of k, rows, columns]. "Outer" is the axis of an operand that is not
// k: a's rows, b's columns.
//
// Loops over registers are unrolled by the template, because the WGSL compiler adds a counter to
// every loop and a clamp to every index that is not a constant.

alias Quad = Quad_$accumulator;
alias Block = array<Quad, 4>;

const THREADS: u32 = $threads;
const THREADS_M: u32 = $tile_m / 4 / $quads_m;
const THREADS_N: u32 = $tile_n / 4 / $quads_n;
const K_QUADS: u32 = $tile_k / 4;
const OUTER_AXIS_a = 1;
const OUTER_AXIS_b = 0;
const OUTER_QUADS_a: u32 = $tile_m / 4;
const OUTER_QUADS_b: u32 = $tile_n / 4;

// A thread's share of the copying: a block of 4 x 4 of one operand per stage. Whole blocks let it
// transpose in registers, and store whole vectors: a store to a vector's component may race.
struct Copy {
  offset: u32,
  // How many of the block's four outer positions exist.
  count: u32,
  k_quad: u32,
  outer_quad: u32,
}

// Blocks are numbered so that neighbouring threads read neighbouring memory. Those past the edge
// read the first one again, for results that are never stored.
fn plan_copy(block: u32, outer_quads: u32, along_k: bool, origin: u32, outer_size: u32,
             outer_stride: u32, k_stride: u32) -> Copy {
  let k_quad = select(block / outer_quads, block % K_QUADS, along_k);
  let outer_quad = select(block % outer_quads, block / K_QUADS, along_k);
  let outer = select(0u, outer_quad * 4u, outer_quad * 4u < outer_size);
  return Copy(origin + outer * outer_stride + k_quad * 4u * k_stride, min(outer_size - outer, 4u),
              k_quad, outer_quad);
}

#for name in a b
// Four steps of k. The padding spreads the stores of a transposing copy over the memory banks.
struct Slab_$name {
  steps: array<array<Quad, OUTER_QUADS_$name>, 4>,
  padding: array<Quad, 8 / K_QUADS>,
}
var<workgroup> stages_$name: array<array<Slab_$name, K_QUADS>, $stages>;

// The block at step `k` of `steps`, and zeros past them.
fn fetch_$name(copy: Copy, k: u32, steps: u32) -> Block {
  let outer_stride = args.$name.strides[0][OUTER_AXIS_$name];
  let k_stride = args.$name.strides[0][1 - OUTER_AXIS_$name];
  let offset = copy.offset + k * k_stride;
  var block = Block();
#if ${name}_transposes
  if k + copy.k_quad * 4u < steps {
#for line in 4
    block[$line] = load_quad_$name(offset + min($line, copy.count - 1u) * outer_stride, 1u, 4u);
#end
  }
#else
#for line in 4
  if k + copy.k_quad * 4u + $line < steps {
    block[$line] = load_quad_$name(offset + $line * k_stride, outer_stride, copy.count);
  }
#end
#end
  return block;
}

fn stash_$name(copy: Copy, stage: u32, block: Block) {
#for line in 4
  stages_$name[stage][copy.k_quad].steps[$line][copy.outer_quad] =
#if ${name}_transposes
      Quad(block[0][$line], block[1][$line], block[2][$line], block[3][$line]);
#else
      block[$line];
#end
#end
}
#end

const A_BLOCKS = OUTER_QUADS_a * K_QUADS;
const ALL_BLOCKS = A_BLOCKS + OUTER_QUADS_b * K_QUADS;

#for turn in copy_turns
var<private> copy$turn: Copy;
var<private> fetched$turn: Block;
#end
#for i in quads_m
#for j in quads_n
var<private> sums${i}_$j: Block;
#end
#end

// `corner` is the tile's first row and column.
fn plan_copies(thread: u32, corner: Place, first_step: u32) {
  var a_at = corner;
  a_at[0].x = first_step;
  var b_at = corner;
  b_at[0].y = first_step;
#for turn in copy_turns
  if thread + $turn * THREADS < A_BLOCKS {
    copy$turn = plan_copy(thread + $turn * THREADS, OUTER_QUADS_a, args.a_along_k != 0u,
                          locate(args.a, a_at), args.m - corner[0].y, args.a.strides[0].y,
                          args.a.strides[0].x);
  } else {
    copy$turn = plan_copy(thread + $turn * THREADS - A_BLOCKS, OUTER_QUADS_b, args.b_along_k != 0u,
                          locate(args.b, b_at), args.n - corner[0].x, args.b.strides[0].x,
                          args.b.strides[0].y);
  }
#end
}

fn fetch_stage(thread: u32, k: u32, steps: u32) {
#for turn in copy_turns
  if thread + $turn * THREADS < A_BLOCKS {
    fetched$turn = fetch_a(copy$turn, k, steps);
  } else if thread + $turn * THREADS < ALL_BLOCKS {
    fetched$turn = fetch_b(copy$turn, k, steps);
  }
#end
}

fn stash_stage(thread: u32, stage: u32) {
#for turn in copy_turns
  if thread + $turn * THREADS < A_BLOCKS {
    stash_a(copy$turn, stage, fetched$turn);
  } else if thread + $turn * THREADS < ALL_BLOCKS {
    stash_b(copy$turn, stage, fetched$turn);
  }
#end
}

fn multiply_step(stage: u32, slab: u32, line: u32, seat: vec2<u32>) {
#for i in quads_m
  let a$i = stages_a[stage][slab].steps[line][seat.y + $i * THREADS_M];
#end
#for j in quads_n
  let b$j = stages_b[stage][slab].steps[line][seat.x + $j * THREADS_N];
#end
#for i in quads_m
#for row in 4
#for j in quads_n
  sums${i}_$j[$row] += a$i[$row] * b$j;
#end
#end
#end
}

fn multiply_stage(stage: u32, seat: vec2<u32>) {
#if unrolled
#for slab in k_quads
#for line in 4
  multiply_step(stage, $slab, $line, seat);
#end
#end
#else
  for (var k = 0u; k < $tile_k; k++) { multiply_step(stage, k / 4u, k % 4u, seat); }
#end
}

// The epilogue is a loop over a copy of the sums, so that its code exists once and not per result.
fn store_tile(corner: Place, seat: vec2<u32>, rows: vec2<u32>) {
  var results: array<array<Quad, $quads_m * 4>, $quads_n>;
#for i in quads_m
#for j in quads_n
#for row in 4
  results[$j][$i * 4 + $row] = sums${i}_$j[$row];
#end
#end
#end
  var at = corner;
  for (var column = 0u; column < $quads_n * 4u; column += $width) {
    at[0].x = corner[0].x + (seat.x + column / 4u * THREADS_N) * 4u + column % 4u;
    if at[0].x >= args.n { return; }
    start_sums();
    for (var row = 0u; row < $quads_m * 4u; row++) {
      at[0].y = corner[0].y + (seat.y + row / 4u * THREADS_M) * 4u + row % 4u;
      if at[0].y >= args.m { break; }
#if groups_m
      if at[0].y < rows.x || at[0].y >= rows.y { continue; }
#end
#if wide
      apply(at, results[column / 4u][row]);
#else
      apply(at, results[column / 4u][row][column % 4u]);
#end
    }
    at[0].y = corner[0].y / ($quads_m * 4u) + seat.y;
    store_sums(at);
  }
}

// The thread's column and row of quads. 32 neighbours sit as 8 x 4, which reads the fewest distinct
// vectors of workgroup memory.
fn seat_of(thread: u32) -> vec2<u32> {
  let group = thread / 32u;
  return vec2(group % (THREADS_N / 8u) * 8u + thread % 8u,
              group / (THREADS_N / 8u) * 4u + thread / 8u % 4u);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(num_workgroups) count: vec3<u32>,
        @builtin(local_invocation_index) thread: u32) {
  let index = workgroup_index(id, count);
  if index >= args.workgroups { return; }
  var corner = unravel(index);
  corner[0] *= vec4<u32>($tile_n, $tile_m, 1, 1);
  let rows = own_rows(corner);
  if max(corner[0].y, rows.x) >= min(corner[0].y + $tile_m, rows.y) { return; }
  let first_step = own_steps(corner).x;
  let steps = own_steps(corner).y - first_step;
  let seat = seat_of(thread);

  plan_copies(thread, corner, first_step);
  fetch_stage(thread, 0u, steps);
  for (var k = 0u; k < steps; k += $tile_k) {
    let stage = k / $tile_k % $stages;
    stash_stage(thread, stage);
    workgroupBarrier();
    // The next stage's loads are in flight during this one's arithmetic.
    fetch_stage(thread, k + $tile_k, steps);
    multiply_stage(stage, seat);
    if $stages == 1 { workgroupBarrier(); }
  }
  store_tile(corner, seat, rows);
}
