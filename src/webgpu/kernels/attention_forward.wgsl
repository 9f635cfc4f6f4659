// An online softmax over a tile's blocks. The 16 threads across a row share its largest score after
// each block, but keep their parts of its sum until the end.

#for i in row_quads
var<private> largest$i: Quad;
var<private> total$i: Quad;
#end

// Turns the scores into weights against the new maximum, and brings the sums so far to it.
fn update_softmax() {
#for i in row_quads
  stash_rows($i, max(max(qk_block$i[0], qk_block$i[1]), max(qk_block$i[2], qk_block$i[3])));
#end
  workgroupBarrier();
#for i in row_quads
  {
    let before = largest$i;
#for step in 16
    largest$i = max(largest$i, steps[$step][seat.y + $i * ROW_THREADS]);
#end
    let shift = select(largest$i, Quad(), is_hidden(largest$i));
    let factors = weights_of(before - shift);
#for column in 4
    pv_block$i[$column] = weights_of(qk_block$i[$column] - shift);
#end
    total$i = total$i * factors + ((pv_block$i[0] + pv_block$i[1]) + (pv_block$i[2] + pv_block$i[3]));
#for row in 4
#for j in sum_quads
    pv_sums${i}_$j[$row] *= factors[$row];
#end
#end
  }
#end
  workgroupBarrier();
}

fn finish_tile() {
#for i in row_quads
  stash_rows($i, total$i);
#end
  workgroupBarrier();
#for i in row_quads
  {
    var total = Quad();
#for step in 16
    total += steps[$step][seat.y + $i * ROW_THREADS];
#end
    let largest = largest$i;
    var factors = Quad();
    for (var row = 0u; row < 4u; row++) {
      if magnitude_bits(total[row]) != 0u {
        factors[row] = divide_f32(from_bits(args.keep_scale), total[row]);
      }
#if has_statistics
      if seat.x == 0u && corner[0].x == 0u && own_row($i, row) < tile_height() {
        write_statistics(Run(row_place(own_row($i, row)), vec4(1u, 0u, 0u, 0u), 2u),
                         Quad(largest[row], total[row], 0.0, 0.0));
      }
#end
    }
    store_pv_sums$i(factors);
  }
#end
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(num_workgroups) count: vec3<u32>,
        @builtin(local_invocation_index) local_index: u32) {
  let index = workgroup_index(id, count);
  if index >= args.workgroups { return; }
  take_tile(index, local_index);
#for i in row_quads
  largest$i = Quad(from_bits(HIDDEN_BITS));
#end
  let walk = start_walk();
  for (var first = walk.x; first < walk.y; first += BLOCK_COLUMNS) {
    let block = Block(corner[0].z, first, min(walk.y - first, BLOCK_COLUMNS));
    let kind = class_of(block);
    if kind == EMPTY { continue; }
    multiply_qk(block);
    fetch_pv_terms(block, 0u);
    finish_scores(block, kind);
    update_softmax();
#if has_keep
    for (var column = 0u; column < 4u; column++) {
#for i in row_quads
      pv_block$i[0] = select(Quad(), pv_block$i[0], kept(block, $i, column));
      pv_block$i = rotated(pv_block$i);
#end
    }
#end
    accumulate_pv(block);
  }
  finish_tile();
}
