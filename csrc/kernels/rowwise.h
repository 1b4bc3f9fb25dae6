// Operations on one row of floats. Lengths are multiples of 16.
#pragma once

namespace tailrace {
namespace {

void rms_norm(const float* row, const float* weight, int columns, float epsilon, float* out) {
  Vec squares = splat(0.0f);
  for (int i = 0; i < columns; i += kLanes) squares = fma(load(row + i), load(row + i), squares);
  const Vec scale = splat(1.0f / __builtin_sqrtf(first(sum_lanes(squares)) / columns + epsilon));
  for (int i = 0; i < columns; i += kLanes) {
    store(out + i, mul(load(weight + i), mul(load(row + i), scale)));
  }
}

void silu_gate(float* gate, const float* up, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const Vec x = load(gate + i);
    store(gate + i, div(mul(x, load(up + i)), add(splat(1.0f), exponential(sub(splat(0.0f), x)))));
  }
}

float exponentiate(const float* logits, int count, float peak, float scale, float* out) {
  Vec total = splat(0.0f);
  for (int i = 0; i < count; i += kLanes) {
    const Vec weight = exponential(mul(sub(load(logits + i), splat(peak)), splat(scale)));
    store(out + i, weight);
    total = add(total, weight);
  }
  return first(sum_lanes(total));
}

void group_peaks(const float* logits, int groups, float* peaks) {
  for (int group = 0; group < groups; ++group, logits += kPeakGroup) {
    peaks[group] = first(max_lanes(max(max(load(logits), load(logits + kLanes)),
                                       max(load(logits + 2 * kLanes), load(logits + 3 * kLanes)))));
  }
}

}  // namespace
}  // namespace tailrace
