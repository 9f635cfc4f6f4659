// dQ for a tile of queries, or `by_key`, dK and dV for a tile of keys. Each kernel computes the
// scores and their gradients for itself, so that no two workgroups add to one sum.

// What attention_summary.wgsl found for the query.
fn summary_at(at: Place) -> Quad { return read_summaries(Run(at, vec4(1u, 0u, 0u, 0u), 4u)); }

// The shifts, inverse sums and deltas of a quad of rows, in one of the thread's columns.
fn summaries_of(block: Block, quad: u32, column: u32) -> mat4x4<f32> {
#if by_key
  let summary = summary_at(column_place(block, seat.x * 4u + column));
  return transpose(mat4x4(summary, summary, summary, summary));
#else
  return transpose(mat4x4(
#for row in 4
      summary_at(row_place(own_row(quad, $row))),
#end
  ));
#end
}

// From the scores in `qk_block` and the weights' gradient in `pv_block`, to the scores' gradient in
// the first and the weights in the second. Both are 0 where a score is hidden.
fn differentiate_softmax(block: Block) {
  for (var column = 0u; column < 4u; column++) {
#for i in row_quads
    {
      let summaries = summaries_of(block, $i, column);
      let exponents = qk_block$i[0] - summaries[0];
      // The driver may round a `score_mod` here otherwise than in forward.
      let weights = exp2(min(exponents, Quad()) * LOG2_E) * summaries[1];
#if has_keep
      let keeps = kept(block, $i, column);
#else
      let keeps = vec4(true);
#end
      let d_weights = select(Quad(), pv_block$i[0] * from_bits(args.keep_scale), keeps);
      var d_scores = weights * (d_weights - summaries[2]);
#if has_slopes
      d_scores *= slopes$i[0];
      slopes$i = rotated(slopes$i);
#end
      qk_block$i[0] = select(d_scores, Quad(), underflows(exponents));
      pv_block$i[0] = select(weights, Quad(), underflows(exponents) | !keeps);
      qk_block$i = rotated(qk_block$i);
      pv_block$i = rotated(pv_block$i);
    }
#end
  }
}

fn visit(block: Block) {
  let kind = class_of(block);
  if kind == EMPTY { return; }
  multiply_qk(block);
#if has_pv_rows
  multiply_pv(block);
#end
#if has_qk_result
  fetch_qk_terms(block, 0u);
#end
  finish_scores(block, kind);
  differentiate_softmax(block);
#if has_qk_result
  accumulate_qk(block);
#end
#if has_pv_result
  fetch_pv_terms(block, 0u);
  accumulate_pv(block);
#end
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(num_workgroups) count: vec3<u32>,
        @builtin(local_invocation_index) local_index: u32) {
  let index = workgroup_index(id, count);
  if index >= args.workgroups { return; }
  take_tile(index, local_index);
  let walk = start_walk();
#if by_key
  let heads = args.heads;
#else
  let heads = 1u;
#end
  for (var head = corner[0].z; head < corner[0].z + heads; head++) {
    for (var first = walk.x; first < walk.y; first += BLOCK_COLUMNS) {
      visit(Block(head, first, min(walk.y - first, BLOCK_COLUMNS)));
    }
  }
#for i in row_quads
#if has_qk_result
#if by_key
  store_qk_sums$i(Quad(from_bits(args.scale)));
#else
  let has_keys$i = bitcast<vec4<u32>>(summaries_of(Block(), $i, 0u)[1]) != vec4(0u);
  store_qk_sums$i(select(Quad(), Quad(from_bits(args.scale)), has_keys$i));
#end
#end
#if has_pv_result
  store_pv_sums$i(Quad(from_bits(args.keep_scale)));
#end
#end
}
