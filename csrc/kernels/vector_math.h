// Maths over `Vec`, the 16 floats that the including instruction set defines.
//
// The order of every operation is written out here and never left to the compiler. That is what
// makes results the same on every instruction set, in any batch and on any number of threads.
#pragma once

namespace tailrace {
namespace {

constexpr float kInfinity = __builtin_inff();

constexpr int kCodeLanes = sizeof(Codes) / 4, kCodeParts = kLanes / kCodeLanes;

using SignedCodes = int32_t __attribute__((vector_size(sizeof(Codes))));

// Signed sums, as floats.
INLINE void store_sums(void* out, Codes sums) {
  using Reals = float __attribute__((vector_size(sizeof(Codes))));
  const Reals reals = __builtin_convertvector(SignedCodes(sums), Reals);
  __builtin_memcpy(out, &reals, sizeof reals);
}

// Every lane gets the result.
INLINE Vec sum_lanes(Vec v) {
  v = add(v, swap<8>(v));
  v = add(v, swap<4>(v));
  v = add(v, swap<2>(v));
  return add(v, swap<1>(v));
}

INLINE Vec max_lanes(Vec v) {
  v = max(v, swap<8>(v));
  v = max(v, swap<4>(v));
  v = max(v, swap<2>(v));
  return max(v, swap<1>(v));
}

// NaN passes through, on every set.
INLINE Vec clamp(Vec v, float low, float high) { return min(splat(high), max(splat(low), v)); }

// Exactly 0 below -60, so that no later product is a slow subnormal.
INLINE Vec exponential(Vec x) {
  const Vec bounded = clamp(x, -60.0f, 60.0f);
  const Vec n = nearest(mul(bounded, splat(1.44269504f)));
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));
  Vec series = fma(splat(1.0f / 720), r, splat(1.0f / 120));
  series = fma(series, r, splat(1.0f / 24));
  series = fma(series, r, splat(1.0f / 6));
  series = fma(series, r, splat(0.5f));
  series = fma(series, r, splat(1.0f));
  series = fma(series, r, splat(1.0f));
  return where_less(x, splat(-60.0f), splat(0.0f), mul(series, power_of_two(n)));
}

template <int Distance>
INLINE Vec butterfly(Vec v) {
  constexpr auto s = [](int lane) { return lane & Distance ? -1.0f : 1.0f; };
  alignas(kLineBytes) static constexpr float signs[kLanes] = {
      s(0), s(1), s(2),  s(3),  s(4),  s(5),  s(6),  s(7),
      s(8), s(9), s(10), s(11), s(12), s(13), s(14), s(15)};
  return fma(v, load(signs), swap<Distance>(v));
}

// The Walsh-Hadamard transform of the 16 lanes, not normalised.
INLINE Vec hadamard(Vec v) { return butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(v)))); }

// The same across `count` whole vectors, a power of two.
INLINE void hadamard_across(float* vectors, int count) {
  for (int distance = 1; distance < count; distance *= 2) {
    for (int i = 0; i < count; ++i) {
      if (i & distance) continue;
      float *low = vectors + i * kLanes, *high = low + distance * kLanes;
      const Vec a = load(low), b = load(high);
      store(low, add(a, b));
      store(high, sub(a, b));
    }
  }
}

// sums[r][c] += sum over k of left[r][k] * right(k, c), in the order of k.
template <int Rows, int Columns, class Right>
INLINE void multiply_add(Vec (&sums)[Rows][Columns], const float* left, size_t left_stride,
                         int depth, Right right) {
#pragma GCC unroll 2
  for (int k = 0; k < depth; ++k) {
    UNROLL for (int c = 0; c < Columns; ++c) {
      const Vec column = right(k, c);
      UNROLL for (int r = 0; r < Rows; ++r) {
        sums[r][c] = fma(splat(left[r * left_stride + k]), column, sums[r][c]);
      }
    }
  }
}

template <class Cell, int Rows, int Columns, class Visit>
INLINE void for_each_cell(Cell (&cells)[Rows][Columns], Visit visit) {
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int c = 0; c < Columns; ++c) visit(cells[r][c], r, c);
  }
}

// How many sums a row can hold at once: a power of two, at most `most`.
constexpr int tile_width(int rows, int most, int registers) {
  return most > 1 && rows * most > registers ? tile_width(rows, most / 2, registers) : most;
}

// Calls body<width>(first) until `count` columns are covered, Width at a time while that many
// remain.
template <int Width, class Body>
INLINE void across_columns(int count, Body body) {
  int first = 0;
  for (; first + Width <= count; first += Width) body.template operator()<Width>(first);
  if constexpr (Width > 1) {
    for (; first < count; ++first) body.template operator()<1>(first);
  }
}

// Calls body<count>(), for a count from 1 to Most that is known only at run time.
template <int Most, class Body>
INLINE void with_constant(int count, Body body) {
  if (count == Most) return body.template operator()<Most>();
  if constexpr (Most > 1) with_constant<Most - 1>(count, body);
}

}  // namespace
}  // namespace tailrace
