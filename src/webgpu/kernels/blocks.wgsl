// The loads of a quantized tensor, `name`, from its format's description in core/block_layout.hpp.
// Offsets count weights from the start of its first block.

fn block_byte(at: u32) -> u32 { return (${name}_memory[at >> 2u] >> ((at & 3u) * 8u)) & 0xffu; }

// Blocks are not aligned.
fn block_word(at: u32) -> u32 {
  let shift = (at & 3u) * 8u;
  return (${name}_memory[at >> 2u] >> shift) | ((${name}_memory[(at + 3u) >> 2u] << 1u) << (31u - shift));
}

fn block_start(offset: u32) -> u32 { return args.$name.first_block + offset / $size * $bytes; }

// The scale and the minimum of the group that `offset` is in.
fn group_scales(offset: u32) -> vec2<f32> {
  let block = block_start(offset);
  let group = offset % $size / $group;
  let first = block + $scale_offset;
#if has_exponent
  let exponent = block_byte(first);
  let scale = from_bits(select((exponent - 1u) << 23u, 0x200000u << (exponent & 1u), exponent < 2u));
#else
  let scale = decode_float16(block_byte(first) | (block_byte(first + 1u) << 8u));
#end
#if has_minima
  let at = block + $group_offset + group % 4u;
  let own = vec2(block_byte(at), block_byte(at + 4u));
  let halves = (vec2(block_byte(at + 8u)) >> vec2(0u, 4u)) & vec2(15u);
  let six_bits = select(halves | ((own >> vec2(6u)) << vec2(4u)), own & vec2(63u), group < 4u);
  return vec2(scale, decode_float16(block_word(first) >> 16u)) * vec2<f32>(six_bits);
#else
#if has_group_scales
  return vec2(scale * f32(decode_int8(block_byte(block + $group_offset + group))), 0.0);
#else
  return vec2(scale, 0.0);
#end
#end
}

// Four weights of one group, from a multiple of 4 on.
fn group_quad(offset: u32, scales: vec2<f32>) -> vec4<f32> {
  let weight = offset % $size;
  var codes = vec4(0u);
#each fields
  {
    let at = block_start(offset) + $offset + weight / $period * $run + weight % $run;
    let shift = weight % $period / $run * $bits;
#if shares_bytes
    let parts = vec4(block_byte(at)) >> (vec4(0u, 1u, 2u, 3u) * $bits + shift);
#else
    let parts = spread_1(block_word(at) >> shift);
#end
    codes |= (parts & vec4(${mask}u)) << vec4(${lowest}u);
  }
#end
#if is_e2m1
  let magnitudes = vec4<f32>((vec4(${magnitudes}u) >> ((codes & vec4(7u)) * 4u)) & vec4(15u));
  let levels = select(magnitudes, -magnitudes, codes > vec4(7u));
#else
#if is_signed
  let levels = vec4<f32>(bitcast<vec4<i32>>(codes << vec4(24u)) >> vec4(24u));
#else
  let levels = vec4<f32>(codes) - ${zero}.0;
#end
#end
  return scales.x * levels - scales.y;
}

fn load_$name(offset: u32) -> f32 {
  return group_quad(offset & ~3u, group_scales(offset))[offset & 3u];
}

fn load_quad_$name(offset: u32, spacing: u32, count: u32) -> vec4<f32> {
#if packed
  return group_quad(offset, group_scales(offset));
#else
  var quad = vec4(0.0);
  for (var i = 0u; i < 4u; i++) { quad[i] = load_$name(offset + min(i, count - 1u) * spacing); }
  return quad;
#end
}
