// Floats to codes, for weights and activations.
//
// In our own formats both pass through the same Hadamard rotation of each block of 32 first. It
// leaves their product alone and spreads an outlier over its block, so that one large value no
// longer sets a coarse scale for 31 small ones.
#pragma once

namespace tailrace {
namespace {

constexpr float kRotationNorm = 0.17677669529663687f;  // 1 / sqrt(32)

// Adds up the lanes that AVX2 adds in one 16-bit sum: two columns of each of four steps.
INLINE Vec sum_half_run(Vec v) {
  v = add(v, swap<1>(v));
  v = add(v, swap<4>(v));
  return add(v, swap<8>(v));
}

// The smallest step at which no code leaves its byte and no 16-bit sum saturates or overflows.
// Each bound leaves room for every code in it to round up.
template <int Bits>
INLINE Vec activation_step(Vec low, Vec high) {
  Vec extent = max(abs(low), abs(high));
  if constexpr (Bits == 8) {
    extent = max(extent, max(abs(add(low, swap<1>(low))), abs(add(high, swap<1>(high)))));
  }
  constexpr float kRunLimit = 32767 / zero_point(Bits) - run_steps(Bits);
  if constexpr (kRunLimit < 127 * 2 * run_steps(Bits)) {
    const Vec run = run_steps(Bits) == kSteps
                        ? sum_half_run(add(abs(low), abs(high)))
                        : max(sum_half_run(abs(low)), sum_half_run(abs(high)));
    extent = max(extent, mul(run, splat(127 / kRunLimit)));
  }
  return max(splat(1e-30f), mul(max_lanes(extent), splat(1.0f / 127)));
}

// For weights of at most `Bits` bits.
template <int Bits>
void quantise_row(const float* row, int columns, const Format& format, ActivationBlock* out) {
  const int width = block_columns(format), zero = zero_point(level_bits(format));
  const bool rotated = format.rotated, summed = format.minimums;
  for (int column = 0; column < columns; column += width, out += kTileTokens) {
    Vec low = load(row + column);
    Vec high = width == kBlock ? load(row + column + kLanes) : splat(0.0f);
    if (rotated) {
      const Vec a = hadamard(low), b = hadamard(high);
      low = add(a, b);
      high = sub(a, b);
    }
    if (summed) out->sum = first(sum_lanes(add(low, high)));
    const Vec step = activation_step<Bits>(low, high);
    const Vec inverse = splat(1.0f / first(step));
    store_bytes(out->codes, nearest(mul(low, inverse)));
    store_bytes(out->codes + kLanes, nearest(mul(high, inverse)));
    out->scale = rotated ? first(step) * kRotationNorm : first(step);
    write_offsets<Bits>(*out, zero);
  }
}

void quantise_activations(const float* row, int columns, const Format& format,
                          ActivationBlock* out) {
  if (level_bits(format) > 6) return quantise_row<8>(row, columns, format, out);
  if (level_bits(format) > 4) return quantise_row<6>(row, columns, format, out);
  quantise_row<4>(row, columns, format, out);
}

INLINE Vec round_to_f16(Vec v) {
  uint16_t rounded[kLanes];
  store_f16(rounded, clamp(v, -65504.0f, 65504.0f));
  return load_f16(rounded);
}

INLINE Vec reciprocal_or_zero(Vec v) {
  return where_less(abs(v), splat(1e-30f), splat(0.0f), div(splat(1.0f), v));
}

INLINE Vec to_code(Vec value, Vec inverse_scale, int bits) {
  return clamp(nearest(mul(value, inverse_scale)), -zero_point(bits), zero_point(bits) - 1);
}

// Each lane is a row with a scale of its own. Candidates map the row's extreme value to points
// around the lowest code; each is refitted by least squares, and the least squared error wins.
void quantise_weights(float* block, int bits, uint16_t* scales) {
  constexpr int kCandidates = 24;
  const auto column = [&](int k) { return load(block + k * kLanes); };

  hadamard_across(block, kBlock);
  Vec extreme = splat(0.0f);
  for (int k = 0; k < kBlock; ++k) {
    const Vec value = mul(column(k), splat(kRotationNorm));
    store(block + k * kLanes, value);
    extreme = where_less(abs(extreme), abs(value), value, extreme);
  }

  const float reach = bits == 4 ? 3.0f : bits == 6 ? 5.0f : 8.0f;  // Codes that the search covers.
  Vec best_scale = splat(0.0f), best_error = splat(kInfinity);
  for (int candidate = 0; candidate < kCandidates; ++candidate) {
    const float target = zero_point(bits) + 1.25f - reach * candidate / kCandidates;
    const Vec guess = mul(extreme, splat(-1.0f / target));
    const Vec inverse = reciprocal_or_zero(guess);
    // Sums are of the residual, which keeps the digits that 8-bit candidates differ in.
    Vec error = splat(0.0f), slope = error, energy = error;
    for (int k = 0; k < kBlock; ++k) {
      const Vec code = to_code(column(k), inverse, bits);
      const Vec residual = fma(code, guess, mul(column(k), splat(-1.0f)));
      error = fma(residual, residual, error);
      slope = fma(residual, code, slope);
      energy = fma(code, code, energy);
    }
    const Vec scale = round_to_f16(sub(guess, mul(slope, reciprocal_or_zero(energy))));
    const Vec shift = sub(scale, guess);
    error = fma(shift, fma(shift, energy, add(slope, slope)), error);
    best_scale = where_less(error, best_error, scale, best_scale);
    best_error = where_less(error, best_error, error, best_error);
  }

  store_f16(scales, best_scale);
  const Vec inverse = reciprocal_or_zero(best_scale);
  for (int k = 0; k < kBlock; ++k) store(block + k * kLanes, to_code(column(k), inverse, bits));
}

}  // namespace
}  // namespace tailrace
