// AVX2 with FMA and F16C. A vector is two registers.
#include <immintrin.h>

#include "../kernels/prelude.h"
#include "x86_runs.h"

namespace tailrace {
namespace {

constexpr int kVecRegisters = 6;

struct Vec {
  __m256 lo, hi;
};

INLINE __m128i load_16(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
INLINE __m256i load_32(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }

INLINE Vec splat(float x) { return {_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
INLINE Vec load(const float* p) { return {_mm256_loadu_ps(p), _mm256_loadu_ps(p + 8)}; }
INLINE Vec load_f16(const uint16_t* p) {
  return {_mm256_cvtph_ps(load_16(p)), _mm256_cvtph_ps(load_16(p + 8))};
}
INLINE Vec load_bf16(const uint16_t* p) {
  const auto widen = [](const uint16_t* half) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_16(half)), 16));
  };
  return {widen(p), widen(p + 8)};
}
INLINE Vec load_bits(const uint8_t* p, int shift, int mask) {
  const auto widen = [&](const uint8_t* half) {
    __m256i words = _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(half)));
    if (mask != 255) {
      words = _mm256_srlv_epi32(words, _mm256_set1_epi32(shift)) & _mm256_set1_epi32(mask);
    }
    return _mm256_cvtepi32_ps(words);
  };
  return {widen(p), widen(p + 8)};
}
INLINE float first(Vec v) { return _mm256_cvtss_f32(v.lo); }

INLINE void store(float* p, Vec v) {
  _mm256_storeu_ps(p, v.lo);
  _mm256_storeu_ps(p + 8, v.hi);
}
INLINE void store_f16(uint16_t* p, Vec v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm256_cvtps_ph(v.lo, 0));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p + 8), _mm256_cvtps_ph(v.hi, 0));
}
INLINE void store_bytes(int8_t* p, Vec v) {
  const __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(v.lo), _mm256_cvtps_epi32(v.hi));
  const __m128i bytes =
      _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm_shuffle_epi32(bytes, 0xd8));
}
INLINE void store_words(int16_t* p, Vec v) {
  const __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(v.lo), _mm256_cvtps_epi32(v.hi));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm256_permute4x64_epi64(words, 0xd8));
}

INLINE Vec add(Vec a, Vec b) { return {a.lo + b.lo, a.hi + b.hi}; }
INLINE Vec sub(Vec a, Vec b) { return {a.lo - b.lo, a.hi - b.hi}; }
INLINE Vec mul(Vec a, Vec b) { return {a.lo * b.lo, a.hi * b.hi}; }
INLINE Vec div(Vec a, Vec b) { return {a.lo / b.lo, a.hi / b.hi}; }
INLINE Vec max(Vec a, Vec b) { return {_mm256_max_ps(a.lo, b.lo), _mm256_max_ps(a.hi, b.hi)}; }
INLINE Vec min(Vec a, Vec b) { return {_mm256_min_ps(a.lo, b.lo), _mm256_min_ps(a.hi, b.hi)}; }
INLINE Vec abs(Vec a) {
  const __m256 sign = _mm256_set1_ps(-0.0f);
  return {_mm256_andnot_ps(sign, a.lo), _mm256_andnot_ps(sign, a.hi)};
}
INLINE Vec nearest(Vec a) {
  constexpr int kMode = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
  return {_mm256_round_ps(a.lo, kMode), _mm256_round_ps(a.hi, kMode)};
}
INLINE Vec fma(Vec a, Vec b, Vec c) {
  return {_mm256_fmadd_ps(a.lo, b.lo, c.lo), _mm256_fmadd_ps(a.hi, b.hi, c.hi)};
}
INLINE Vec power_of_two(Vec n) {
  const auto raise = [](__m256 half) {
    const __m256i biased = _mm256_add_epi32(_mm256_cvtps_epi32(half), _mm256_set1_epi32(127));
    return _mm256_castsi256_ps(_mm256_slli_epi32(biased, 23));
  };
  return {raise(n.lo), raise(n.hi)};
}
INLINE Vec where_less(Vec a, Vec b, Vec yes, Vec no) {
  return {_mm256_blendv_ps(no.lo, yes.lo, _mm256_cmp_ps(a.lo, b.lo, _CMP_LT_OQ)),
          _mm256_blendv_ps(no.hi, yes.hi, _mm256_cmp_ps(a.hi, b.hi, _CMP_LT_OQ))};
}
template <int Distance>
INLINE Vec swap(Vec v) {
  if constexpr (Distance == 8) {
    return {v.hi, v.lo};
  } else if constexpr (Distance == 4) {
    return {_mm256_permute2f128_ps(v.lo, v.lo, 1), _mm256_permute2f128_ps(v.hi, v.hi, 1)};
  } else {
    constexpr int kOrder = Distance == 1 ? 0xb1 : 0x4e;
    return {_mm256_shuffle_ps(v.lo, v.lo, kOrder), _mm256_shuffle_ps(v.hi, v.hi, kOrder)};
  }
}

using Codes = uint32_t __attribute__((vector_size(32)));

INLINE Codes look_up(const uint8_t* table, Codes codes) {
  return Codes(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16(table)), __m256i(codes)));
}
INLINE Codes join_words(const uint16_t* high, const uint16_t* low) {
  return Codes(_mm256_cvtepu16_epi32(load_16(high))) << 16 |
         Codes(_mm256_cvtepu16_epi32(load_16(low)));
}
INLINE Codes scale_low_words(Codes pairs, int16_t factor) {
  return Codes(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi32(uint16_t(factor))));
}
INLINE Codes shift_right(Codes codes, int bits) {
  return Codes(_mm256_srlv_epi32(__m256i(codes), _mm256_set1_epi32(bits)));
}
INLINE Codes widen_bytes(const uint8_t* bytes) {
  return Codes(_mm256_cvtepu8_epi16(load_16(bytes)));
}

// Keeps a sum in its register and in its order. Left alone, compilers regroup the additions into
// trees that need more than 16 registers.
INLINE void pin(__m256i& sum) { asm volatile("" : "+x"(sum)); }

INLINE Codes add_pair_products(Codes sums, Codes pairs, int32_t pair) {
  __m256i sum = _mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi32(pair));
  pin(sum = _mm256_add_epi32(__m256i(sums), sum));
  return Codes(sum);
}
INLINE Codes add_byte_products(Codes sums, Codes bytes, int32_t repeated) {
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(bytes), _mm256_set1_epi8(1));
  return add_pair_products(sums, Codes(pairs), repeated);
}

}  // namespace
}  // namespace tailrace

#include "../kernels/stores.h"

namespace tailrace {
namespace {

// One run of steps for 16 rows, summed in 16 bits: two instructions for every 32 products.
template <class Store, int Bits, int Tokens>
INLINE void sum_run(const uint8_t* codes, const ActivationBlock* input, int run,
                    __m256i (&sums)[Tokens][2]) {
  UNROLL for (int token = 0; token < Tokens; ++token) {
    sums[token][0] = sums[token][1] = _mm256_set1_epi32(load_word(input[token].run_offsets[run]));
  }
  constexpr int kRunSteps = lesser(Store::kSteps, run_steps(Bits));
  UNROLL for (int i = 0; i < kRunSteps; ++i) {
    const int step = run * kRunSteps + i;
    const __m256i weights[2] = {__m256i(load_step<Store::kBits>(codes, step)),
                                __m256i(load_step<Store::kBits>(codes + 32, step))};
    UNROLL for (int token = 0; token < Tokens; ++token) {
      const __m256i four = _mm256_set1_epi32(load_word(input[token].codes + 4 * step));
      UNROLL for (int half = 0; half < 2; ++half) {
        __m256i& sum = sums[token][half];
        sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(weights[half], four));
        pin(sum);
      }
    }
  }
}

INLINE __m256i widen(__m256i sums) { return _mm256_madd_epi16(sums, _mm256_set1_epi16(1)); }

template <class Store, int Bits, int Tokens>
[[gnu::noinline]] void integer_tile(const Tile& tile, Prefetcher ahead) {
  constexpr int kRuns = ceil_div(Store::kSteps, run_steps(Bits));
  const uint8_t* const strip = tile.weights;
  const ActivationBlock* input = tile.input;
  float* const out = tile.out;
  for (int block = 0, blocks = tile.blocks; block < blocks; ++block, input += kTileTokens) {
#pragma GCC unroll 1
    for (int panel = 0; panel < 2; ++panel) {
      ahead.advance();
      const uint8_t* codes = Store::codes(strip, block, panel);
      __m256i sums[Tokens][2];
      volatile __m256i first_run[Tokens][2];  // In memory: the registers are taken.
      sum_run<Store, Bits>(codes, input, 0, sums);
      if constexpr (kRuns == 2) {
        UNROLL for (int token = 0; token < Tokens; ++token) {
          UNROLL for (int half = 0; half < 2; ++half) {
            first_run[token][half] = widen(sums[token][half]);
          }
        }
        sum_run<Store, Bits>(codes, input, 1, sums);
      }
      const Vec scales = Store::scales(strip, block, panel);
      UNROLL for (int token = 0; token < Tokens; ++token) {
        const auto total = [&](int half) INLINE_LAMBDA {
          __m256i sum = widen(sums[token][half]);
          if constexpr (kRuns == 2) sum = _mm256_add_epi32(sum, first_run[token][half]);
          return _mm256_cvtepi32_ps(sum);
        };
        float* cell = out + token * kStripRows + panel * kPanelRows;
        store(cell, fma({total(0), total(1)}, mul(scales, splat(input[token].scale)), load(cell)));
      }
    }
  }
}

}  // namespace
}  // namespace tailrace

#include "../kernels/table.h"

const tailrace::Kernels tailrace::kAvx2Kernels = tailrace::kTable;
