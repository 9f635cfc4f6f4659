// The ops that work in whole steps: rounding, floored division, bits, and from float to float.

fn rounded(x: f32, whole: f32) -> f32 { return select(x, copysign_f32(whole, x), is_finite(x)); }
fn floor_f32(x: f32) -> f32 { return rounded(x, floor(x)); }
fn ceil_f32(x: f32) -> f32 { return rounded(x, ceil(x)); }
fn round_f32(x: f32) -> f32 { return rounded(x, round(x)); }
fn trunc_f32(x: f32) -> f32 { return rounded(x, trunc(x)); }

// Neighbouring floats of one sign have neighbouring bits. Neither float is NaN.
fn next_bits(start: u32, goal: u32, sign: u32) -> u32 {
  if start == goal || ((start | goal) & ~sign) == 0u { return goal; }
  if (start & ~sign) == 0u { return (goal & sign) | 1u; }
  return select(start - 1u, start + 1u, ((start ^ goal) & sign) == 0u && goal > start);
}

// |x| = significand * 2^(exponent - 150).
fn significand_and_exponent(x: f32) -> vec2<u32> {
  let exponent = max(magnitude_bits(x) >> 23u, 1u);
  return vec2(magnitude_bits(x) - ((exponent - 1u) << 23u), exponent);
}

struct FloatDivision { quotient: f32, rest: f32 }

// Long division of the significands, 8 bits a step, for a finite `a` and a `b` other than 0 and
// NaN. The rest is exact, and so is the quotient while a float can hold it.
fn divide_floored(a: f32, b: f32) -> FloatDivision {
  var result = FloatDivision(0.0, abs_f32(a));
  if magnitude_bits(a) >= magnitude_bits(b) {
    let top = significand_and_exponent(a);
    let bottom = significand_and_exponent(b);
    var rest = top.x % bottom.x;
    result.quotient = f32(top.x / bottom.x);
    for (var left = top.y - bottom.y; left != 0u; left -= min(left, 8u)) {
      let shift = min(left, 8u);
      result.quotient = result.quotient * f32(1u << shift) + f32((rest << shift) / bottom.x);
      rest = (rest << shift) % bottom.x;
    }
    result.rest = f32(rest) * 0x1p-23f * power_of_two(i32(bottom.y) - 127);
  }
  if sign_bit(a) != sign_bit(b) && magnitude_bits(result.rest) != 0u {
    result = FloatDivision(result.quotient + 1.0, abs(b) - result.rest);
  }
  return FloatDivision(with_sign_of(a, with_sign_of(b, result.quotient)), copysign_f32(result.rest, b));
}

fn can_divide(a: f32, b: f32) -> bool { return is_finite(a) && !is_nan(b) && magnitude_bits(b) != 0u; }

fn floor_divide_f32(a: f32, b: f32) -> f32 {
  if can_divide(a, b) && is_finite(b) { return divide_floored(a, b).quotient; }
  let has_no_limit = is_nan(a) || is_nan(b) || magnitude_bits(a) == magnitude_bits(b);
  let size = select(0u, INFINITY_BITS, is_finite(b));
  return nan_if(has_no_limit, from_bits(size | (sign_bit(a) ^ sign_bit(b))));
}

fn remainder_f32(a: f32, b: f32) -> f32 {
  if can_divide(a, b) { return divide_floored(a, b).rest; }
  return from_bits(NAN_BITS);
}

struct IntegerDivision { quotient: Int64, rest: Int64 }

// Of sizes up to 2^63. WGSL's % is left out for signed numbers, where drivers disagree.
fn divide_sizes(a: Int64, b: Int64) -> IntegerDivision {
  if (a.y | b.y) == 0u { return IntegerDivision(Int64(a.x / b.x, 0u), Int64(a.x % b.x, 0u)); }
  var quotient = a;
  var rest = Int64();
  for (var bit = 0; bit < 64; bit++) {
    rest = add_i64(rest, rest) | Int64(quotient.y >> 31u, 0u);
    quotient = add_i64(quotient, quotient);
    if select(rest.y > b.y, rest.x >= b.x, rest.y == b.y) {
      rest = subtract_i64(rest, b);
      quotient.x |= 1u;
    }
  }
  return IntegerDivision(quotient, rest);
}

fn divide_floored_i64(a: Int64, b: Int64) -> IntegerDivision {
  if all(b == Int64()) { return IntegerDivision(); }
  var result = divide_sizes(abs_i64(a), abs_i64(b));
  if (a.y ^ b.y) >= SIGN_BIT {
    let is_exact = all(result.rest == Int64());
    result.quotient = select(~result.quotient, negative_i64(result.quotient), is_exact);
    result.rest = select(subtract_i64(abs_i64(b), result.rest), Int64(), is_exact);
  }
  result.rest = select(result.rest, negative_i64(result.rest), b.y >= SIGN_BIT);
  return result;
}

fn floor_divide_i64(a: Int64, b: Int64) -> Int64 { return divide_floored_i64(a, b).quotient; }
fn remainder_i64(a: Int64, b: Int64) -> Int64 { return divide_floored_i64(a, b).rest; }
fn floor_divide_i32(a: i32, b: i32) -> i32 {
  return i32_from_i64(floor_divide_i64(i64_from_i32(a), i64_from_i32(b)));
}
fn remainder_i32(a: i32, b: i32) -> i32 {
  return i32_from_i64(remainder_i64(i64_from_i32(a), i64_from_i32(b)));
}

fn bitwise_invert_i32(x: i32) -> i32 { return ~x; }
fn bitwise_invert_i64(x: Int64) -> Int64 { return ~x; }
fn bitwise_and_i32(a: i32, b: i32) -> i32 { return a & b; }
fn bitwise_or_i32(a: i32, b: i32) -> i32 { return a | b; }
fn bitwise_xor_i32(a: i32, b: i32) -> i32 { return a ^ b; }
fn bitwise_and_i64(a: Int64, b: Int64) -> Int64 { return a & b; }
fn bitwise_or_i64(a: Int64, b: Int64) -> Int64 { return a | b; }
fn bitwise_xor_i64(a: Int64, b: Int64) -> Int64 { return a ^ b; }

// WGSL takes a shift's count modulo 32.

fn bitwise_left_shift_i32(a: i32, count: i32) -> i32 {
  return select(0, a << bitcast<u32>(count), bitcast<u32>(count) < 32u);
}
fn bitwise_right_shift_i32(a: i32, count: i32) -> i32 { return a >> min(bitcast<u32>(count), 31u); }

fn bitwise_left_shift_i64(a: Int64, count: Int64) -> Int64 {
  let bits = count.x & 31u;
  let near = Int64(a.x << bits, (a.y << bits) | ((a.x >> 1u) >> (31u - bits)));
  return select(Int64(), select(Int64(0u, near.x), near, count.x < 32u), count.y == 0u && count.x < 64u);
}

fn bitwise_right_shift_i64(a: Int64, count: Int64) -> Int64 {
  let bounded = select(63u, min(count.x, 63u), count.y == 0u);
  let bits = bounded & 31u;
  let high = bitcast<i32>(a.y) >> bits;
  let near = Int64((a.x >> bits) | ((a.y << 1u) << (31u - bits)), bitcast<u32>(high));
  return select(i64_from_i32(high), near, bounded < 32u);
}
