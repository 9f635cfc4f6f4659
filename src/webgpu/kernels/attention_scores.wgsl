// Which blocks a tile of attention_tile.wgsl visits, and how their products become scores.
//
// Places count from the start of what the launch binds. Signed numbers are true indices of queries
// and keys; they and the offset are within 2^30, so no sum of two overflows.

const HIDDEN_BITS = SIGN_BIT | INFINITY_BITS;
const EMPTY = 0;
const PARTIAL = 1;
const FULL = 2;

// The sequence's range of keys, and its `q_offset`.
var<private> key_begin: i32;
var<private> key_end: i32;
var<private> q_offset: i32;

fn row_index(at: Place) -> i32 { return i32(args.row_origin + at[0].y); }
fn column_index(column: u32) -> i32 { return i32(args.column_origin + column); }

// Reads the sequence's range, and returns the columns that the tile may see within its chunk.
fn start_walk() -> vec2<u32> {
#if has_ranges
  let range = read_ranges(Run(row_place(0u), vec4(1u, 0u, 0u, 0u), 4u));
#else
  let range = vec4(0, i32(args.keys), 0, 0);
#end
  key_begin = range.x;
  key_end = range.y;
  // Without causality, every key lies before every query's limit.
  q_offset = select(1 << 30u, range.z, args.causal != 0u);
  let first_row = row_index(corner);
  let last_row = first_row + i32(head_rows) - 1;
  var first = column_index(corner[1].y * args.chunk);
#if by_key
  var end = min(first + i32(args.chunk), column_index(args.columns));
  if last_row < key_begin || first_row >= key_end { return vec2(0u); }
  first = max(first, (max(first_row, key_begin) - q_offset) & -i32(BLOCK_COLUMNS));
#else
  if args.counts_from_start != 0u {
    first = key_begin + i32((args.first_chunk + corner[1].y) * args.chunk);
  }
  var end = min(last_row + q_offset, key_end - 1) + 1;
  if first >= end { return vec2(0u); }
  end = first + min(end - first, i32(args.chunk));
  first = max(first, key_begin);
#end
  if first >= end { return vec2(0u); }
  return vec2(u32(first), u32(end)) - args.column_origin;
}

fn class_of(block: Block) -> i32 {
#if has_blocks
  let row = u32(row_index(corner)) / $class_side;
  let column = u32(column_index(block.first)) / $class_side;
  var at = corner;
#if by_key
  at[0] = vec4(row, column, block.head, at[0].w);
#else
  at[0] = vec4(column, row, block.head, at[0].w);
#end
  let first = get_blocks(at);
#if folds
  for (var head = 1u; head < args.heads; head++) {
    at[0].z++;
    if get_blocks(at) != first { return PARTIAL; }
  }
#end
  return first;
#else
#if has_mask_mod
  return PARTIAL;
#else
  return FULL;
#end
#end
}

// Whether a column's row of an operand is read, or taken for zeros: a weight of 0 does not stop a
// NaN. Left out are a query that has no key, and a key that no query sees.
fn takes_part(at: Place) -> bool {
#if by_key
  return magnitude_bits(summary_at(at).y) != 0u;
#else
#if has_mask_mod
  return get_seen(at) != 0;
#else
  return true;
#end
#end
}

// The place of the thread's score in a view of [..., queries, keys].
fn score_place(block: Block, row: u32, column: u32) -> Place {
  let of_row = row_place(row);
  let of_column = column_place(block, seat.x * 4u + column);
#if by_key
  var at = of_column;
  at[0].x = of_row[0].y;
#else
  var at = of_row;
  at[0].x = of_column[0].y;
#end
  return at;
}

#for function in score_mod mask_mod keep
#if has_$function
fn run_$function(at: Place, score: f32) -> ${function}_Results {
  return ${function}_evaluate(
#each ${function}_inputs
#if given
      score,
#else
#if position
      locate_wide(args.$name, args.${name}_high, at),
#else
      get_$name(at),
#end
#end
#end
  );
}
#end
#end

fn is_visible(block: Block, row: u32, column: u32) -> bool {
  let at = score_place(block, row, column);
#if by_key
  let query = column_index(at[0].y);
  let key = i32(args.row_origin + at[0].x);
#else
  let query = row_index(at);
  let key = column_index(at[0].x);
#end
  return (seat.x * 4u + column < block.count) & (key >= key_begin) & (key < key_end)
#if has_mask_mod
      & (run_mask_mod(at, 0.0).out0 != 0)
#end
      & (key - query <= q_offset);
}

// Whether the range, causality or the edge hides any score of the block.
fn is_cut(block: Block) -> bool {
  let rows = row_index(corner) + vec2(0, i32(head_rows) - 1);
  let columns = column_index(block.first) + vec2(0, i32(block.count) - 1);
#if by_key
  let is_outside = rows.x < key_begin || rows.y >= key_end || rows.y - columns.x > q_offset;
#else
  let is_outside = columns.y - rows.x > q_offset;
#end
  return is_outside || block.count < BLOCK_COLUMNS;
}

#if has_slopes
#for i in row_quads
var<private> slopes$i: Quads;
#end
#end

// Hides from the compiler where `x` came from. If it fused the scaling with the subtraction of the
// maximum, the largest score's rounding error would be its exponent, and huge scores would overflow.
fn opaque(x: Quad) -> Quad { return bitcast<Quad>(bitcast<vec4<u32>>(x) ^ vec4(args.zero)); }

// Turns the products in `qk_block` into scores, which are -inf where they are hidden.
fn finish_scores(block: Block, kind: i32) {
#for i in row_quads
#for column in 4
  qk_block$i[$column] = opaque(qk_block$i[$column] * from_bits(args.scale));
#end
#end
#if has_score_mod
  for (var column = 0u; column < 4u; column++) {
#for i in row_quads
#for row in 4
    {
      let results = run_score_mod(score_place(block, own_row($i, $row), column), qk_block$i[0][$row]);
      qk_block$i[0][$row] = results.out0;
#if has_slopes
      slopes$i[0][$row] = results.out1;
#end
    }
#end
    qk_block$i[0] = opaque(qk_block$i[0]);
    qk_block$i = rotated(qk_block$i);
#if has_slopes
    slopes$i = rotated(slopes$i);
#end
#end
  }
#end
  if kind == FULL && !is_cut(block) { return; }
  for (var column = 0u; column < 4u; column++) {
#for i in row_quads
#for row in 4
    qk_block$i[0][$row] = select(from_bits(HIDDEN_BITS), qk_block$i[0][$row],
                                 is_visible(block, own_row($i, $row), column));
#end
    qk_block$i = rotated(qk_block$i);
#end
  }
}

#if has_keep
// Which of a quad of rows dropout keeps, in one of the thread's columns.
fn kept(block: Block, quad: u32, column: u32) -> vec4<bool> {
  return vec4(
#for row in 4
      run_keep(score_place(block, own_row(quad, $row), column), 0.0).out0 != 0,
#end
  );
}
#end

fn is_hidden(scores: Quad) -> vec4<bool> { return bitcast<vec4<u32>>(scores) == vec4(HIDDEN_BITS); }

// From -80 down to -inf, by the bits: WGSL promises nothing of `exp2` there.
fn underflows(exponents: Quad) -> vec4<bool> {
  const LEAST_BITS = 0xc2a00000u;
  return bitcast<vec4<u32>>(exponents) - LEAST_BITS <= vec4(HIDDEN_BITS - LEAST_BITS);
}

fn weights_of(exponents: Quad) -> Quad {
  return select(exp2(exponents * LOG2_E), Quad(), underflows(exponents));
}
