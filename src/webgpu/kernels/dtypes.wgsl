// Each dtype's bits, to and from the type that it is computed in. The bits sit at the low end of a
// word: `decode` ignores the rest of it, and `encode` leaves the rest 0.
//
// Narrow floats are encoded with integers, because WGSL leaves their rounding and overflow to the
// driver. So every adapter has them.

// The magnitude of `x` in a format of `mantissa` bits, rounded to the nearest even.
fn encode_magnitude(x: f32, mantissa: u32, bias: u32, overflow: u32, nan: u32) -> u32 {
  let bits = magnitude_bits(x);
  let lowest_normal = 128u - bias;
  let is_subnormal = (bits >> 23u) < lowest_normal;
  let shift = select(0u, min(lowest_normal - (bits >> 23u), 8u + mantissa), is_subnormal)
      + 23u - mantissa;
  let rebased = select(bits - ((127u - bias) << 23u), (bits & 0x7fffffu) | 0x800000u, is_subnormal);
  let rounded = (rebased + (1u << (shift - 1u)) - 1u + ((rebased >> shift) & 1u)) >> shift;
  return select(min(rounded, overflow), nan, is_nan(x));
}

fn encode_float32(x: f32) -> u32 { return bitcast<u32>(x); }
fn decode_float32(bits: u32) -> f32 { return from_bits(bits); }

fn encode_float16(x: f32) -> u32 {
  return (sign_bit(x) >> 16u) | encode_magnitude(x, 10u, 15u, 0x7c00u, 0x7e00u);
}
fn decode_float16(bits: u32) -> f32 { return unpack2x16float(bits).x; }

fn encode_bfloat16(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  return select(bits + 0x7fffu + ((bits >> 16u) & 1u), NAN_BITS, is_nan(x)) >> 16u;
}
fn decode_bfloat16(bits: u32) -> f32 { return from_bits(bits << 16u); }

fn encode_float8_e5m2(x: f32) -> u32 {
  return (sign_bit(x) >> 24u) | encode_magnitude(x, 2u, 15u, 0x7cu, 0x7fu);
}
fn decode_float8_e5m2(bits: u32) -> f32 { return decode_float16(bits << 8u); }

fn encode_float8_e4m3fn(x: f32) -> u32 {
  return (sign_bit(x) >> 24u) | encode_magnitude(x, 3u, 7u, 0x7eu, 0x7fu);
}
fn decode_float8_e4m3fn(bits: u32) -> f32 {
  let value = decode_float16(((bits & 0x80u) << 8u) | ((bits & 0x7fu) << 7u)) * 256.0;
  return select(value, from_bits(NAN_BITS), (bits & 0x7fu) == 0x7fu);
}

fn encode_int64(x: Int64) -> Int64 { return x; }
fn decode_int64(bits: Int64) -> Int64 { return bits; }

fn encode_int32(x: i32) -> u32 { return bitcast<u32>(x); }
fn decode_int32(bits: u32) -> i32 { return bitcast<i32>(bits); }

fn encode_int8(x: i32) -> u32 { return bitcast<u32>(x) & 0xffu; }
fn decode_int8(bits: u32) -> i32 { return bitcast<i32>(bits << 24u) >> 24u; }

fn encode_uint8(x: i32) -> u32 { return bitcast<u32>(x) & 0xffu; }
fn decode_uint8(bits: u32) -> i32 { return i32(bits & 0xffu); }

fn encode_bool(x: i32) -> u32 { return u32(x != 0); }
fn decode_bool(bits: u32) -> i32 { return i32((bits & 0xffu) != 0u); }

// Four elements of 4, 2 or 1 bytes, from their memory to a word each, and back.
alias Packed_4 = vec4<u32>;
alias Packed_2 = vec2<u32>;
alias Packed_1 = u32;
fn spread_4(bits: Packed_4) -> vec4<u32> { return bits; }
fn spread_2(bits: Packed_2) -> vec4<u32> { return bits.xxyy >> vec4(0u, 16u, 0u, 16u); }
fn spread_1(bits: Packed_1) -> vec4<u32> { return vec4(bits) >> vec4(0u, 8u, 16u, 24u); }
fn join_4(words: vec4<u32>) -> Packed_4 { return words; }
fn join_2(words: vec4<u32>) -> Packed_2 { return words.xz | (words.yw << vec2(16u)); }
fn join_1(words: vec4<u32>) -> Packed_1 { return dot(words, vec4(1u, 1u << 8u, 1u << 16u, 1u << 24u)); }
