// More of the op table, built on scalar_ops.wgsl: logarithms, and the inverse and hyperbolic
// functions. A driver may simplify `(1 + x) - 1` to x, so no formula here relies on such a rounding.

const PI = 3.141592654;

fn isnan_f32(x: f32) -> f32 { return f32(is_nan(x)); }
fn isfinite_f32(x: f32) -> f32 { return f32(is_finite(x)); }
fn is_infinite(x: f32) -> bool { return magnitude_bits(x) == INFINITY_BITS; }
fn copysign_f32(a: f32, b: f32) -> f32 { return from_bits(magnitude_bits(a) | sign_bit(b)); }
fn nan_if(condition: bool, x: f32) -> f32 { return select(x, from_bits(NAN_BITS), condition); }
fn is_above_one(x: f32) -> bool { return magnitude_bits(x) > 0x3f800000u; }

// Below 2^-30, where a function of slope 1 through the origin is x, be that subnormal.
fn keep_tiny(x: f32, result: f32) -> f32 { return select(result, x, magnitude_bits(x) < (97u << 23u)); }

fn expm1_f32(x: f32) -> f32 {
  let near = x + x * x * (1.0 / 2.0 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * (1.0 / 120.0
      + x * (1.0 / 720.0 + x * (1.0 / 5040.0 + x * (1.0 / 40320.0 + x * (1.0 / 362880.0))))))));
  return keep_nan(x, keep_tiny(x, select(exp_f32(x) - 1.0, near, abs(x) < 0.7)));
}

fn exp2_f32(x: f32) -> f32 {
  let bounded = clamp(x, -160.0, 130.0);
  return keep_nan(x, exp2_split(round(bounded), bounded - round(bounded)));
}

// atanh(s), for |s| up to 1/3.
fn atanh_near_zero(s: f32) -> f32 {
  let z = s * s;
  return s + s * z * (1.0 / 3.0 + z * (1.0 / 5.0 + z * (1.0 / 7.0 + z * (1.0 / 9.0
      + z * (1.0 / 11.0 + z * (1.0 / 13.0 + z * (1.0 / 15.0)))))));
}

fn log1p_f32(x: f32) -> f32 {
  let near = 2.0 * atanh_near_zero(x / (2.0 + x));
  return keep_nan(x, keep_tiny(x, select(log_f32(1.0 + x), near, x > -0.5 && x < 1.0)));
}

// The exponent is kept apart, so that these two are exact for the powers of their base.

fn log2_f32(x: f32) -> f32 {
  let parts = log_parts(x);
  return select(log_f32(x), parts.x + parts.y * LOG2_E, is_finite(log_f32(x)));
}

fn log10_f32(x: f32) -> f32 {
  let parts = log_parts(x);
  // log10(2) in two parts, of which the first times the exponent is exact.
  let result = parts.x * 0.301025390625 + (parts.x * 4.605038981e-6 + parts.y * 0.4342944819);
  return select(log_f32(x), result, is_finite(log_f32(x)));
}

// exp(|x|) / 2, which is finite for a while after exp(|x|) is not.
fn half_exp(x: f32) -> f32 {
  let bounded = min(abs(x), 90.0);
  let whole = round(bounded * LOG2_E);
  return exp2_split(whole - 1.0, rest_after_ln_2(bounded, whole) * LOG2_E);
}

fn cosh_f32(x: f32) -> f32 {
  let half = half_exp(x);
  return keep_nan(x, half + 0.25 / min(half, 0x1p60f));
}

fn sinh_f32(x: f32) -> f32 {
  let z = x * x;
  let near = x + x * z * (1.0 / 6.0 + z * (1.0 / 120.0 + z * (1.0 / 5040.0 + z * (1.0 / 362880.0))));
  let half = half_exp(x);
  let far = with_sign_of(x, half - 0.25 / min(half, 0x1p60f));
  return keep_nan(x, keep_tiny(x, select(far, near, abs(x) < 1.0)));
}

fn asinh_f32(x: f32) -> f32 {
  let a = abs(x);
  let near = log1p_f32(a + a * a / (1.0 + sqrt(1.0 + a * a)));
  return keep_nan(x, keep_tiny(x, with_sign_of(x, select(log_f32(a) + LN_2, near, a < 0x1p12f))));
}

fn acosh_f32(x: f32) -> f32 {
  let near = log1p_f32((x - 1.0) + sqrt((x - 1.0) * (x + 1.0)));
  return keep_nan(x, nan_if(x < 1.0, select(log_f32(x) + LN_2, near, x < 0x1p12f)));
}

fn atanh_f32(x: f32) -> f32 {
  let a = abs(x);
  let far = select(0.5 * log_f32((1.0 + a) / (1.0 - a)), from_bits(INFINITY_BITS), a == 1.0);
  let result = select(with_sign_of(x, far), atanh_near_zero(x), a < 1.0 / 3.0);
  return nan_if(is_above_one(x), keep_tiny(x, result));
}

// atan(t), for t from 0 to 1. From tan(pi / 8) on, the angle is taken from the diagonal.
fn atan_to_one(t: f32) -> f32 {
  let is_steep = t > 0.414213562;
  let s = select(t, (t - 1.0) / (t + 1.0), is_steep);
  let z = s * s;
  let angle = s - s * z * (1.0 / 3.0 - z * (1.0 / 5.0 - z * (1.0 / 7.0 - z * (1.0 / 9.0
      - z * (1.0 / 11.0 - z * (1.0 / 13.0 - z * (1.0 / 15.0 - z * (1.0 / 17.0))))))));
  return select(angle, angle + PI / 4.0, is_steep);
}

// The smaller and the larger of two sizes. A NaN is larger than any.
fn sorted_sizes(a: f32, b: f32) -> vec2<f32> {
  let sizes = vec2(magnitude_bits(a), magnitude_bits(b));
  return vec2(from_bits(min(sizes.x, sizes.y)), from_bits(max(sizes.x, sizes.y)));
}

// The smaller over the larger, which is 0 for two zeros and 1 for two infinities.
fn ratio_of(sizes: vec2<f32>) -> f32 {
  if sizes.x == 0.0 || is_infinite(sizes.y) { return f32(is_infinite(sizes.x)); }
  return divide_f32(sizes.x, sizes.y);
}

fn atan2_f32(y: f32, x: f32) -> f32 {
  var angle = atan_to_one(ratio_of(sorted_sizes(y, x)));
  angle = select(angle, PI / 2.0 - angle, magnitude_bits(y) > magnitude_bits(x));
  angle = select(angle, PI - angle, sign_bit(x) != 0u);
  return keep_nan(y, keep_nan(x, copysign_f32(angle, y)));
}

fn other_leg(x: f32) -> f32 { return sqrt((1.0 - x) * (1.0 + x)); }
fn atan_f32(x: f32) -> f32 { return keep_tiny(x, atan2_f32(x, 1.0)); }
fn asin_f32(x: f32) -> f32 { return nan_if(is_above_one(x), keep_tiny(x, atan2_f32(x, other_leg(x)))); }
fn acos_f32(x: f32) -> f32 { return nan_if(is_above_one(x), atan2_f32(other_leg(x), x)); }

// Scaling by a power of two keeps the squares in range, and hypot(3, 4) exact.
fn hypot_f32(a: f32, b: f32) -> f32 {
  let sizes = sorted_sizes(a, b);
  let exponent = clamp(i32(magnitude_bits(sizes.y) >> 23u) - 127, -126, 126);
  let scaled = sizes * power_of_two(-exponent);
  let result = keep_nan(sizes.y, sqrt_f32(dot(scaled, scaled)) * power_of_two(exponent));
  return select(result, from_bits(INFINITY_BITS), is_infinite(a) || is_infinite(b));
}

fn logaddexp_f32(a: f32, b: f32) -> f32 {
  let top = maximum_f32(a, b);
  return select(top, top + log1p_f32(exp_f32(-abs(a - b))), is_finite(a) && is_finite(b));
}
