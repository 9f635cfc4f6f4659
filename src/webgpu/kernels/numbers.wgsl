// The three types that kernels compute in, their arithmetic, and conversions between them.
//
// A driver may assume that no float is NaN or infinite, so those are recognised by their bits.

// Low word first. Emulated, because core WebGPU has no 64-bit integer.
alias Int64 = vec2<u32>;

alias Value_f32 = f32;
alias Value_i32 = i32;
alias Value_i64 = Int64;
alias Quad_f32 = vec4<f32>;
alias Quad_i32 = vec4<i32>;
alias Quad_i64 = array<Int64, 4>;

const SIGN_BIT = 0x80000000u;
const INFINITY_BITS = 0x7f800000u;
const NAN_BITS = 0x7fc00000u;
const LOWEST_I64 = Int64(0u, SIGN_BIT);
const HIGHEST_I64 = Int64(0xffffffffu, 0x7fffffffu);

// A function, because a constant expression may not be NaN or infinite.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn magnitude_bits(x: f32) -> u32 { return bitcast<u32>(x) & ~SIGN_BIT; }
fn sign_bit(x: f32) -> u32 { return bitcast<u32>(x) & SIGN_BIT; }
fn is_nan(x: f32) -> bool { return magnitude_bits(x) > INFINITY_BITS; }
fn is_finite(x: f32) -> bool { return magnitude_bits(x) < INFINITY_BITS; }
fn keep_nan(x: f32, result: f32) -> f32 { return select(result, x, is_nan(x)); }
fn power_of_two(exponent: i32) -> f32 { return from_bits(u32(exponent + 127) << 23u); }

// An integer that orders as the float does, with the two zeros equal.
fn ordinal(x: f32) -> i32 {
  let size = i32(magnitude_bits(x));
  return select(size, -size, sign_bit(x) != 0u);
}

// Ranks order as the values do, with NaN above everything.
fn rank_of_f32(x: f32) -> i32 { return select(ordinal(x), 0x7fffffff, is_nan(x)); }
fn rank_of_i32(x: i32) -> i32 { return x; }
fn rank_of_i64(x: Int64) -> Int64 { return x; }

fn add_f32(a: f32, b: f32) -> f32 { return a + b; }
fn subtract_f32(a: f32, b: f32) -> f32 { return a - b; }
fn multiply_f32(a: f32, b: f32) -> f32 { return a * b; }
// Floats are compared as integers. NVIDIA's driver turns a float comparison and a `select` into a
// minimum or a maximum, which loses NaN.
fn are_ordered(a: f32, b: f32) -> bool {
  return max(magnitude_bits(a), magnitude_bits(b)) <= INFINITY_BITS;
}
fn equal_f32(a: f32, b: f32) -> bool { return are_ordered(a, b) & (ordinal(a) == ordinal(b)); }
fn less_f32(a: f32, b: f32) -> bool { return are_ordered(a, b) & (ordinal(a) < ordinal(b)); }
fn less_equal_f32(a: f32, b: f32) -> bool { return are_ordered(a, b) & (ordinal(a) <= ordinal(b)); }
fn maximum_f32(a: f32, b: f32) -> f32 { return keep_nan(a, keep_nan(b, max(a, b))); }
fn minimum_f32(a: f32, b: f32) -> f32 { return keep_nan(a, keep_nan(b, min(a, b))); }

fn add_i32(a: i32, b: i32) -> i32 { return a + b; }
fn subtract_i32(a: i32, b: i32) -> i32 { return a - b; }
fn multiply_i32(a: i32, b: i32) -> i32 { return a * b; }
fn equal_i32(a: i32, b: i32) -> bool { return a == b; }
fn less_i32(a: i32, b: i32) -> bool { return a < b; }
fn less_equal_i32(a: i32, b: i32) -> bool { return a <= b; }
fn maximum_i32(a: i32, b: i32) -> i32 { return max(a, b); }
fn minimum_i32(a: i32, b: i32) -> i32 { return min(a, b); }

fn multiply_wide(a: u32, b: u32) -> Int64 {
  let low = (a & 0xffffu) * (b & 0xffffu);
  let first = (a >> 16u) * (b & 0xffffu) + (low >> 16u);
  let second = (a & 0xffffu) * (b >> 16u) + (first & 0xffffu);
  return Int64(a * b, (a >> 16u) * (b >> 16u) + (first >> 16u) + (second >> 16u));
}

fn add_i64(a: Int64, b: Int64) -> Int64 { return a + b + Int64(0u, u32(a.x + b.x < a.x)); }
fn subtract_i64(a: Int64, b: Int64) -> Int64 { return a - b - Int64(0u, u32(a.x < b.x)); }
fn multiply_i64(a: Int64, b: Int64) -> Int64 {
  return multiply_wide(a.x, b.x) + Int64(0u, a.x * b.y + a.y * b.x);
}
fn equal_i64(a: Int64, b: Int64) -> bool { return all(a == b); }
fn less_i64(a: Int64, b: Int64) -> bool {
  return select(bitcast<i32>(a.y) < bitcast<i32>(b.y), a.x < b.x, a.y == b.y);
}
fn less_equal_i64(a: Int64, b: Int64) -> bool { return !less_i64(b, a); }
fn maximum_i64(a: Int64, b: Int64) -> Int64 { return select(a, b, less_i64(a, b)); }
fn minimum_i64(a: Int64, b: Int64) -> Int64 { return select(b, a, less_i64(a, b)); }
fn negative_i64(x: Int64) -> Int64 { return subtract_i64(Int64(), x); }
fn abs_i64(x: Int64) -> Int64 { return select(x, negative_i64(x), x.y >= SIGN_BIT); }

fn f32_from_f32(x: f32) -> f32 { return x; }
fn f32_from_i32(x: i32) -> f32 { return f32(x); }
fn i32_from_i32(x: i32) -> i32 { return x; }
fn i32_from_i64(x: Int64) -> i32 { return bitcast<i32>(x.x); }
fn i64_from_i64(x: Int64) -> Int64 { return x; }
fn i64_from_i32(x: i32) -> Int64 { return bitcast<Int64>(vec2(x, x >> 31u)); }

// Rounds once: the bits that do not fit in a word survive as one sticky bit.
fn f32_from_i64(x: Int64) -> f32 {
  let size = abs_i64(x);
  var result = f32(size.x);
  if size.y != 0u {
    let shift = 31u - firstLeadingBit(size.y);
    let top = (size.y << shift) | ((size.x >> 1u) >> (31u - shift));
    result = f32(top | u32((size.x << shift) != 0u)) * power_of_two(32 - i32(shift));
  }
  return select(result, -result, x.y >= SIGN_BIT);
}

// These two truncate and saturate; NaN gives 0.
fn i32_from_f32(x: f32) -> i32 {
  return select(select(i32(x), 0x7fffffff, x >= 0x1p31f), 0, is_nan(x));
}

fn i64_from_f32(x: f32) -> Int64 {
  let high = floor(abs(x) * 0x1p-32f);
  let size = Int64(u32(abs(x) - high * 0x1p32f), u32(high));
  let exact = select(size, negative_i64(size), x < 0.0);
  let saturated = select(HIGHEST_I64, LOWEST_I64, x < 0.0);
  return select(select(exact, saturated, abs(x) >= 0x1p63f), Int64(), is_nan(x));
}
