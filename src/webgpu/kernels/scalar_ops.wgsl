// The op table in WGSL, as `<name>_<type>`, beyond the arithmetic of numbers.wgsl.
//
// WGSL's own functions are only loosely accurate, and undefined for large or special arguments, so
// the transcendental ones are built here on `exp2` and division alone.

const LOG2_E = 1.442695041;
const LN_2 = 0.693147181;

fn negative_f32(x: f32) -> f32 { return from_bits(bitcast<u32>(x) ^ SIGN_BIT); }
fn abs_f32(x: f32) -> f32 { return from_bits(magnitude_bits(x)); }
fn sign_f32(x: f32) -> f32 { return f32(x > 0.0) - f32(x < 0.0); }
fn relu_f32(x: f32) -> f32 { return keep_nan(x, max(x, 0.0)); }
fn with_sign_of(x: f32, size: f32) -> f32 { return from_bits(bitcast<u32>(size) ^ sign_bit(x)); }

fn negative_i32(x: i32) -> i32 { return 0 - x; }
fn abs_i32(x: i32) -> i32 { return abs(x); }
fn sign_i32(x: i32) -> i32 { return sign(x); }
fn relu_i32(x: i32) -> i32 { return max(x, 0); }

fn sign_i64(x: Int64) -> Int64 {
  return i64_from_i32(select(i32(any(x != Int64())), -1, x.y >= SIGN_BIT));
}
fn relu_i64(x: Int64) -> Int64 { return maximum_i64(x, Int64()); }

fn pow_i64(base: Int64, exponent: Int64) -> Int64 {
  if exponent.y >= SIGN_BIT && !equal_i64(abs_i64(base), Int64(1u, 0u)) { return Int64(); }
  var result = Int64(1u, 0u);
  var square = base;
  var rest = exponent;
  while any(rest != Int64()) {
    result = select(result, multiply_i64(result, square), (rest.x & 1u) != 0u);
    square = multiply_i64(square, square);
    rest = Int64((rest.x >> 1u) | (rest.y << 31u), rest.y >> 1u);
  }
  return result;
}
fn pow_i32(base: i32, exponent: i32) -> i32 {
  return i32_from_i64(pow_i64(i64_from_i32(base), i64_from_i32(exponent)));
}

// The top 12 bits of the significand: products of such halves are exact with or without an FMA.
fn upper_half(x: f32) -> f32 { return from_bits(bitcast<u32>(x) & 0xfffff000u); }

// `total - a * b` without rounding the product.
fn residual(total: f32, a: f32, b: f32) -> f32 {
  let a_high = upper_half(a);
  let b_high = upper_half(b);
  let high = (total - a_high * b_high) - (a - a_high) * b_high;
  return (high - a_high * (b - b_high)) - (a - a_high) * (b - b_high);
}

// Whether `residual` can neither overflow nor underflow around `x`.
fn is_moderate(x: f32) -> bool { return magnitude_bits(x) - (50u << 23u) < (190u << 23u); }

// A GPU multiplies by a rounded reciprocal, which misses exact quotients and is 0 for a huge `b`.
fn divide_f32(a: f32, b: f32) -> f32 {
  let scale = select(1.0, 0.25, abs(b) > 0x1p125f);
  let quotient = (a * scale) / (b * scale);
  let refined = quotient + residual(a, quotient, b) / b;
  return select(quotient, refined, is_moderate(a) & is_moderate(b) & is_moderate(quotient));
}

fn sqrt_f32(x: f32) -> f32 {
  let root = sqrt(x);
  let refined = select(root, root + 0.5 * residual(x, root, root) / root, is_moderate(x));
  return select(refined, from_bits(NAN_BITS), x < 0.0);
}

// 2^(whole + fraction). Two factors let the result reach 0 and infinity.
fn exp2_split(whole: f32, fraction: f32) -> f32 {
  let exponent = i32(clamp(whole, -200.0, 200.0));
  return exp2(fraction) * power_of_two(exponent >> 1u) * power_of_two(exponent - (exponent >> 1u));
}

// x - whole * ln 2, with ln 2 in two parts, of which the first times `whole` is exact.
fn rest_after_ln_2(x: f32, whole: f32) -> f32 { return (x - whole * 0.693359375) + whole * 2.12194440e-4; }

fn exp_f32(x: f32) -> f32 {
  let bounded = clamp(x, -110.0, 90.0);
  let whole = round(bounded * LOG2_E);
  return keep_nan(x, exp2_split(whole, rest_after_ln_2(bounded, whole) * LOG2_E));
}

// (e, ln m), where the finite `|x|` is 2^e m and m is within a factor of sqrt 2 of 1.
fn log_parts(x: f32) -> vec2<f32> {
  let is_subnormal = magnitude_bits(x) < 0x800000u;
  let bits = select(magnitude_bits(x), bitcast<u32>(f32(magnitude_bits(x))), is_subnormal);
  let exponent = bitcast<i32>(bits - 0x3f3504f3u) >> 23u;
  let m = from_bits(bits - bitcast<u32>(exponent << 23u));
  let s = (m - 1.0) / (m + 1.0);
  let z = s * s;
  let series = z * (2.0 / 3.0 + z * (2.0 / 5.0 + z * (2.0 / 7.0 + z * (2.0 / 9.0))));
  return vec2(f32(exponent - select(0, 149, is_subnormal)), s * (2.0 + series));
}

fn log_f32(x: f32) -> f32 {
  if magnitude_bits(x) == 0u { return from_bits(SIGN_BIT | INFINITY_BITS); }
  let parts = log_parts(x);
  let result = select(x, parts.x * LN_2 + parts.y, is_finite(x));
  return select(result, from_bits(NAN_BITS), sign_bit(x) != 0u);
}

// |base|^exponent, for a finite base other than 0 and a finite exponent.
fn pow_magnitude(base: f32, exponent: f32) -> f32 {
  if exponent == floor(exponent) && abs(exponent) <= 16.0 {
    // Repeated squaring is exact wherever the result can be.
    var result = 1.0;
    var square = select(abs(base), divide_f32(1.0, abs(base)), exponent < 0.0);
    for (var rest = u32(abs(exponent)); rest != 0u; rest >>= 1u) {
      result = select(result, result * square, (rest & 1u) != 0u);
      square *= square;
    }
    return result;
  }
  let parts = log_parts(base);
  let y = clamp(exponent, -0x1p40f, 0x1p40f);
  let large = upper_half(y) * parts.x;
  let small = (y - upper_half(y)) * parts.x + y * (parts.y * LOG2_E);
  let whole = round(large + small);
  return exp2_split(whole, clamp((large - whole) + small, -1.0, 1.0));
}

// The special cases are those of C's `pow`.
fn pow_f32(base: f32, exponent: f32) -> f32 {
  if base == 1.0 || exponent == 0.0 { return 1.0; }
  if is_nan(base) || is_nan(exponent) { return from_bits(NAN_BITS); }
  let is_whole = exponent == floor(exponent);
  if base < 0.0 && is_finite(base) && !is_whole { return from_bits(NAN_BITS); }
  var size = select(0.0, from_bits(INFINITY_BITS), (abs(base) > 1.0) == (exponent > 0.0));
  if abs(base) == 1.0 {
    size = 1.0;
  } else if magnitude_bits(base) != 0u && is_finite(base) && is_finite(exponent) {
    size = pow_magnitude(base, exponent);
  }
  let is_odd = is_whole && abs(exponent) < 0x1p24f && (u32(abs(exponent)) & 1u) != 0u;
  return select(size, with_sign_of(base, size), is_odd);
}

// The bits of 2 / pi, after one word of zeros.
const TWO_OVER_PI = array<u32, 8>(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u,
                                  0xdb629599u, 0x3c439041u, 0xfe5163abu);

fn two_over_pi_from(bit: u32) -> u32 {
  return (TWO_OVER_PI[bit >> 5u] << (bit & 31u))
      | ((TWO_OVER_PI[(bit >> 5u) + 1u] >> 1u) >> (31u - (bit & 31u)));
}

// sin(|x| + turns * pi / 2). The angle is reduced in integers (Payne and Hanek), so that any size
// is right: only the 96 bits of 2 / pi around the units of the product matter.
fn sine_after(x: f32, turns: u32) -> f32 {
  var angle = abs(x);
  var quadrant = turns;
  if angle > 0.785398 {
    let significand = (magnitude_bits(x) & 0x7fffffu) | 0x800000u;
    let first = (magnitude_bits(x) >> 23u) - 120u;
    let quarter_turns = add_i64(
        multiply_wide(significand, two_over_pi_from(first + 32u)),
        Int64(multiply_wide(significand, two_over_pi_from(first + 64u)).y,
              significand * two_over_pi_from(first)));
    let nearest = (quarter_turns.y + (1u << 29u)) >> 30u;
    angle = f32_from_i64(quarter_turns - Int64(0u, nearest << 30u)) * (1.570796327 * 0x1p-62);
    quadrant += nearest;
  }
  let z = angle * angle;
  let sine = angle + angle * z * (-1.0 / 6.0 + z * (1.0 / 120.0 + z * (-1.0 / 5040.0
      + z * (1.0 / 362880.0))));
  let cosine = 1.0 + z * (-0.5 + z * (1.0 / 24.0 + z * (-1.0 / 720.0 + z * (1.0 / 40320.0
      - z * (1.0 / 3628800.0)))));
  let size = select(sine, cosine, (quadrant & 1u) != 0u);
  return select(from_bits(NAN_BITS), select(size, -size, (quadrant & 2u) != 0u), is_finite(x));
}

fn sin_f32(x: f32) -> f32 { return with_sign_of(x, sine_after(x, 0u)); }
fn cos_f32(x: f32) -> f32 { return sine_after(x, 1u); }

// The polynomials below are minimax fits, each to a relative error of 3e-7 or less in float32.

fn tanh_f32(x: f32) -> f32 {
  let z = x * x;
  let near = x + x * z * (-0.333332837 + z * (0.133316889 + z * (-0.0537687056
      + z * (0.0207536276 - z * 0.00585216517))));
  let far = 1.0 - 2.0 / (exp2(min(abs(x), 20.0) * (2.0 * LOG2_E)) + 1.0);
  return keep_nan(x, select(with_sign_of(x, far), near, z < 0.36));
}

fn gaussian(x: f32) -> f32 { return exp2(x * x * (-0.5 * LOG2_E)); }

// The normal distribution's mass beyond |x|, computed directly because `1 - erf` cancels.
fn normal_tail(x: f32) -> f32 {
  let t = 1.0 / (1.0 + 0.3 * abs(x));
  return gaussian(x) * t * (0.119629301 + t * (0.120753959 + t * (0.099913463 + t * (0.12856175
      + t * (-0.0536839329 + t * (0.206353858 + t * (-0.157203317 + t * 0.0356748328)))))));
}

fn normal_cdf(x: f32) -> f32 {
  let tail = normal_tail(x);
  return select(1.0 - tail, tail, x < 0.0);
}

fn erf_f32(x: f32) -> f32 {
  let z = x * x;
  let near = x * (1.12837911 + z * (-0.37612626 + z * (0.112835854 + z * (-0.0268538129
      + z * (0.00518832775 + z * (-0.000801019312 + z * 7.85385782e-05))))));
  return select(with_sign_of(x, 1.0 - 2.0 * normal_tail(x * 1.414213562)), near, z < 1.0);
}

// sigmoid(x) and sigmoid(-x), neither by subtracting the other from 1.
fn sigmoid_pair(x: f32) -> vec2<f32> {
  let decay = exp_f32(-abs(x));
  let larger = 1.0 / (1.0 + decay);
  return select(vec2(larger, decay * larger), vec2(decay * larger, larger), x < 0.0);
}

// The tanh form of GELU is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x^2)).
const GELU_LINEAR = 1.595769122;
const GELU_CUBIC = 0.0713548163;

fn sigmoid_f32(x: f32) -> f32 { return sigmoid_pair(x).x; }
fn silu_f32(x: f32) -> f32 { return x * sigmoid_f32(x); }
fn gelu_f32(x: f32) -> f32 { return x * normal_cdf(x); }
fn gelu_tanh_f32(x: f32) -> f32 { return x * sigmoid_f32(x * (GELU_LINEAR + GELU_CUBIC * x * x)); }

fn gelu_slope_f32(x: f32) -> f32 { return normal_cdf(x) + x * gaussian(x) * 0.398942280; }

fn silu_slope_f32(x: f32) -> f32 {
  let gate = sigmoid_pair(x);
  return gate.x * (1.0 + x * gate.y);
}

fn gelu_tanh_slope_f32(x: f32) -> f32 {
  let z = min(x * x, 400.0);
  let gate = sigmoid_pair(x * (GELU_LINEAR + GELU_CUBIC * z));
  return gate.x + x * gate.x * gate.y * (GELU_LINEAR + 3.0 * GELU_CUBIC * z);
}

fn threefry_round(words: vec2<u32>, rotation: u32) -> vec2<u32> {
  let sum = words.x + words.y;
  return vec2(sum, ((words.y << rotation) | (words.y >> (32u - rotation))) ^ sum);
}

// The top 24 bits of Threefry-2x32-20.
fn random_i64(key: Int64, counter: Int64) -> Int64 {
  var keys = vec3(key, key.x ^ key.y ^ 0x1bd11bdau);
  var rotations = vec4(13u, 15u, 26u, 6u);
  var words = counter + key;
#for injection in 5
#for turn in 4
  words = threefry_round(words, rotations[$turn]);
#end
  keys = keys.yzx;
  words += keys.xy + vec2(0u, $injection + 1u);
  rotations = vec4(30u, 44u, 42u, 30u) - rotations;
#end
  return words.yx;
}

fn random_f32(key: Int64, counter: Int64) -> f32 {
  return f32(random_i64(key, counter).y >> 8u) * 0x1p-24f;
}
