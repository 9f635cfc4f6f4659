// One thread per element of the output, for matrices too small to fill a tile. The axes are those
// of gemm_tiled.wgsl.

fn run_place(at: Place) {
  let rows = own_rows(at);
  if at[0].y < rows.x || at[0].y >= rows.y { return; }
  let steps = own_steps(at);
  let first = steps.x;
  var a_at = at;
  a_at[0].x = first;
  var b_at = at;
  b_at[0].y = first;
  var a_offset = locate(args.a, a_at);
  var b_offset = locate(args.b, b_at);

  var sum = Accumulator();
#if group_quads
  let a_stride = args.a.strides[0].x;
  for (var left = steps.y - first; left != 0u; left -= 4u * $group_quads) {
    let scales = group_scales(b_offset);
    var sums = vec4(0.0);
#for quad in group_quads
    sums += load_quad_a(a_offset + 4u * $quad * a_stride, a_stride, 4u) *
        group_quad(b_offset + 4u * $quad, scales);
#end
    sum += (sums.x + sums.y) + (sums.z + sums.w);
    a_offset += 4u * $group_quads * a_stride;
    b_offset += 4u * $group_quads;
  }
#else
  for (var left = steps.y - first; left != 0u; left--) {
    sum = add_$accumulator(sum, multiply_$accumulator(load_a(a_offset), load_b(b_offset)));
    a_offset += args.a.strides[0].x;
    b_offset += args.b.strides[0].y;
  }
#end
  start_sums();
  apply(at, sum);
  store_sums(at);
}
