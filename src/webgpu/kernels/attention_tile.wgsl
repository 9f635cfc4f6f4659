// The GEMMs of attention's three kernels. A workgroup owns `tile_rows` rows of the scores, and walks
// along them a block of 64 columns at a time. Rows are queries and columns keys, or the other way
// round in the kernel that goes `by_key`.
//
// There are two sides. `qk` has the queries and keys, whose products are the scores; `pv` has the
// output's gradient and the values. On either, `multiply` gives a block of products, and
// `accumulate` adds such a block, times the side's columns, to the tile's sums.
//
// The axes are [chunk of the walk, batch, group, head of the group, row, width]. Both GEMMs go
// through workgroup memory 16 steps at a time, as in gemm_tiled.wgsl, which says why the template
// unrolls the loops over registers. Sixteen threads lie across a block, and each has four columns
// of `row_quads` quads of rows.

alias Quad = Quad_f32;
alias Quads = array<Quad, 4>;

const THREADS: u32 = $threads;
const TILE_ROWS: u32 = $tile_rows;
const ROW_THREADS = THREADS / 16u;
const ROW_QUADS = TILE_ROWS / 4u;
const BLOCK_COLUMNS = 64u;
// A workgroup sums this much of the width. Others, which compute the same scores, sum the rest.
const PART_QUADS: u32 = 16 * $sum_quads;

// A step has the rows' quads, and then the columns'. Its odd length spreads stores over the banks.
var<workgroup> steps: array<array<Quad, ROW_QUADS + PART_QUADS + 1>, 16>;

struct Block {
  head: u32,
  first: u32,
  count: u32,
}

var<private> thread: u32;
// The thread's quad of columns, and its first quad of rows.
var<private> seat: vec2<u32>;
// The tile's first row, and the first of the width that it sums.
var<private> corner: Place;
// The tile's rows in each head. One that `folds` has those of all the heads of a group.
var<private> head_rows: u32;

fn take_tile(index: u32, local_index: u32) {
  thread = local_index;
  // 32 neighbours sit as 8 x 4, which reads the fewest distinct vectors of workgroup memory.
  seat = vec2(thread / 32u % 2u * 8u + thread % 8u, thread / 64u * 4u + thread / 8u % 4u);
  corner = unravel(index);
#if by_key
#else
  // The last queries see the most keys, so they start first.
  corner[0].y = args.grid[0].y - 1u - corner[0].y;
#end
  corner[0] *= vec4(4u * PART_QUADS, TILE_ROWS, args.heads, 1u);
  head_rows = min(TILE_ROWS, args.rows - corner[0].y);
}

fn tile_height() -> u32 {
#if folds
  return head_rows * args.heads;
#else
  return head_rows;
#end
}

fn own_row(quad: u32, lane: u32) -> u32 { return (seat.y + quad * ROW_THREADS) * 4u + lane; }

// Past the edge, these two give the last row or column again, for results that are never used.
fn row_place(row: u32) -> Place {
  let inside = min(row, tile_height() - 1u);
  var at = corner;
  at[0].x = 0u;
#if folds
  at[0].y += inside % head_rows;
  at[0].z += inside / head_rows;
#else
  at[0].y += inside;
#end
  return at;
}

fn column_place(block: Block, column: u32) -> Place {
  var at = corner;
  at[0].x = 0u;
  at[0].y = block.first + min(column, block.count - 1u);
  at[0].z = block.head;
  return at;
}

// Brings the next column to the front, so that a loop can reach each without indexing registers.
fn rotated(columns: Quads) -> Quads { return Quads(columns[1], columns[2], columns[3], columns[0]); }

// Gives each of the 16 threads across the block a step, for a quad of its rows.
fn stash_rows(quad: u32, values: Quad) { steps[seat.x][seat.y + quad * ROW_THREADS] = values; }

#for name in qk_rows qk_columns pv_rows pv_columns
#if has_$name
// Four elements of the row at `offset`, from `first` on, and zeros past `width`.
fn fetch_$name(offset: u32, first: u32, width: u32) -> Quad {
  if first >= width { return Quad(); }
  let stride = args.$name.strides[0].x;
  let quad = load_quad_$name(offset + first * stride, stride, min(width - first, 4u));
#if aligned
  return quad;
#else
  return select(Quad(), quad, first + vec4(0u, 1u, 2u, 3u) < vec4(width));
#end
}
#end
#end

#for side in qk pv
#for i in row_quads
// A quad of rows for each of the thread's columns.
var<private> ${side}_block$i: Quads;
#end

#if has_${side}_rows
// A thread copies 4 rows or columns by 4 of the width in each turn, and transposes them.
fn ${side}_offsets(block: Block, copy: u32) -> vec4<u32> {
  var offsets: vec4<u32>;
  let first = copy / 4u * 4u;
  if first < TILE_ROWS {
#for line in 4
    offsets[$line] = locate(args.${side}_rows, row_place(first + $line));
#end
  } else {
#for line in 4
    offsets[$line] = locate(args.${side}_columns, column_place(block, first - TILE_ROWS + $line));
#end
  }
  return offsets;
}

fn fetch_${side}_factors(offsets: vec4<u32>, copy: u32, k: u32) -> Quads {
  var lines = Quads();
  if copy < TILE_ROWS {
#for line in 4
    lines[$line] = fetch_${side}_rows(offsets[$line], k + copy % 4u * 4u, args.${side}_width);
#end
  } else if copy < TILE_ROWS + BLOCK_COLUMNS {
#for line in 4
    lines[$line] = fetch_${side}_columns(offsets[$line], k + copy % 4u * 4u, args.${side}_width);
#end
  }
  return lines;
}

fn multiply_${side}_step(step: u32) {
  let columns = steps[step][ROW_QUADS + seat.x];
#for i in row_quads
  let rows$i = steps[step][seat.y + $i * ROW_THREADS];
#for column in 4
  ${side}_block$i[$column] = fma(rows$i, Quad(columns[$column]), ${side}_block$i[$column]);
#end
#end
}

// All three kernels sum a score in the same order, so they get the same bits.
fn multiply_$side(block: Block) {
#for i in row_quads
  ${side}_block$i = Quads();
#end
#for turn in factor_turns
  let copy$turn = thread + $turn * THREADS;
  let offsets$turn = ${side}_offsets(block, copy$turn);
  var lines$turn = fetch_${side}_factors(offsets$turn, copy$turn, 0u);
#end
  for (var k = 0u; k < args.${side}_width; k += 16u) {
#for turn in factor_turns
    if copy$turn < TILE_ROWS + BLOCK_COLUMNS {
      // In this order of the steps, eight neighbours store to eight different banks.
#for lane in 4
      steps[copy$turn % 4u * 2u + $lane % 2u + $lane / 2u * 8u][copy$turn / 4u] = Quad(
          lines$turn[0][$lane], lines$turn[1][$lane], lines$turn[2][$lane], lines$turn[3][$lane]);
#end
    }
#end
    workgroupBarrier();
#for turn in factor_turns
    lines$turn = fetch_${side}_factors(offsets$turn, copy$turn, k + 16u);
#end
#if unrolled
#for step in 16
    multiply_${side}_step($step);
#end
#else
    for (var step = 0u; step < 16u; step++) { multiply_${side}_step(step); }
#end
    workgroupBarrier();
  }
}
#end

#if has_${side}_result
#for i in row_quads
#for j in sum_quads
// A quad of the width for each of four rows.
var<private> ${side}_sums${i}_$j: Quads;
#end
#end
#for turn in term_turns
var<private> ${side}_terms$turn: Quad;
#end

// Round r takes the rth column of each thread, so that every thread has one to hand over.
fn fetch_${side}_terms(block: Block, round: u32) {
#for turn in term_turns
  {
    let copy = thread + $turn * THREADS;
    let column = copy / PART_QUADS * 4u + round;
    let at = column_place(block, column);
    let terms = fetch_${side}_columns(locate(args.${side}_columns, at),
                                      corner[0].x + copy % PART_QUADS * 4u, args.${side}_width);
    ${side}_terms$turn = select(Quad(), terms, (column < block.count) & takes_part(at));
  }
#end
}

fn accumulate_${side}_step(step: u32) {
#for j in sum_quads
  let terms$j = steps[step][ROW_QUADS + seat.x + $j * 16u];
#end
#for i in row_quads
  let weights$i = steps[step][seat.y + $i * ROW_THREADS];
#for row in 4
#for j in sum_quads
  ${side}_sums${i}_$j[$row] = fma(Quad(weights$i[$row]), terms$j, ${side}_sums${i}_$j[$row]);
#end
#end
#end
}

// The caller has fetched the terms of round 0, early enough to hide their latency.
fn accumulate_$side(block: Block) {
  for (var round = 0u; round < 4u; round++) {
#for i in row_quads
    stash_rows($i, ${side}_block$i[0]);
    ${side}_block$i = rotated(${side}_block$i);
#end
#for turn in term_turns
    steps[(thread + $turn * THREADS) / PART_QUADS][ROW_QUADS + thread % PART_QUADS] = ${side}_terms$turn;
#end
    workgroupBarrier();
    if round < 3u { fetch_${side}_terms(block, round + 1u); }
#if unrolled
#for step in 16
    accumulate_${side}_step($step);
#end
#else
    for (var step = 0u; step < 16u; step++) { accumulate_${side}_step(step); }
#end
    workgroupBarrier();
  }
}

// A factor of 0 gives zeros, whatever the sums hold.
fn store_${side}_quad(row: u32, quad: u32, sums: Quad, factor: f32) {
  var at = row_place(row);
  at[0].x = corner[0].x + (seat.x + quad * 16u) * 4u;
  if row >= tile_height() || at[0].x >= args.${side}_width { return; }
  write_${side}_result(Run(at, vec4(1u, 0u, 0u, 0u), min(args.${side}_width - at[0].x, 4u)),
                       select(sums * factor, Quad(), magnitude_bits(factor) == 0u));
}

#for i in row_quads
fn store_${side}_sums$i(factors: Quad) {
#for j in sum_quads
  for (var row = 0u; row < 4u; row++) {
    store_${side}_quad(own_row($i, row), $j, ${side}_sums${i}_$j[0], factors[row]);
    ${side}_sums${i}_$j = rotated(${side}_sums${i}_$j);
  }
#end
}
#end
#end
#end
