// The reference: what each primitive means, in plain C++. The other sets must match it bit for bit.
#include <cmath>

#include "../half.h"
#include "../kernels/prelude.h"

namespace tailrace {
namespace {

constexpr int kVecRegisters = 1;

struct Vec {
  float lane[kLanes];
};

template <class Lane>
INLINE Vec each(Lane lane) {
  Vec v;
#pragma GCC unroll 1
  for (int i = 0; i < kLanes; ++i) v.lane[i] = lane(i);
  return v;
}

#define EACH(expression) each([&]([[maybe_unused]] int i) { return expression; })

int32_t to_integer(float x) { return x == x ? int32_t(x) : 0; }

Vec splat(float x) { return EACH(x); }
Vec load(const float* p) { return EACH(p[i]); }
Vec load_f16(const uint16_t* p) { return EACH(from_f16(p[i])); }
Vec load_bf16(const uint16_t* p) { return EACH(from_bf16(p[i])); }
Vec load_bits(const uint8_t* p, int shift, int mask) { return EACH(float(p[i] >> shift & mask)); }
float first(const Vec& v) { return v.lane[0]; }

void store(float* p, const Vec& v) {
  for (int i = 0; i < kLanes; ++i) p[i] = v.lane[i];
}
void store_f16(uint16_t* p, const Vec& v) {
  for (int i = 0; i < kLanes; ++i) p[i] = to_f16(v.lane[i]);
}
// The lanes hold whole numbers from -128 to 127.
void store_bytes(int8_t* p, const Vec& v) {
  for (int i = 0; i < kLanes; ++i) p[i] = int8_t(to_integer(v.lane[i]));
}
// The lanes fit, once they are rounded to the nearest.
void store_words(int16_t* p, const Vec& v) {
  for (int i = 0; i < kLanes; ++i) p[i] = int16_t(to_integer(std::nearbyint(v.lane[i])));
}

Vec add(const Vec& a, const Vec& b) { return EACH(a.lane[i] + b.lane[i]); }
Vec sub(const Vec& a, const Vec& b) { return EACH(a.lane[i] - b.lane[i]); }
Vec mul(const Vec& a, const Vec& b) { return EACH(a.lane[i] * b.lane[i]); }
Vec div(const Vec& a, const Vec& b) { return EACH(a.lane[i] / b.lane[i]); }
Vec max(const Vec& a, const Vec& b) { return EACH(a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]); }
Vec min(const Vec& a, const Vec& b) { return EACH(a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]); }
Vec abs(const Vec& a) { return EACH(std::fabs(a.lane[i])); }
Vec nearest(const Vec& a) { return EACH(std::nearbyint(a.lane[i])); }
Vec fma(const Vec& a, const Vec& b, const Vec& c) {
  return EACH(std::fma(a.lane[i], b.lane[i], c.lane[i]));
}
// The lanes hold whole numbers from -126 to 127.
Vec power_of_two(const Vec& n) { return EACH(std::ldexp(1.0f, to_integer(n.lane[i]))); }
Vec where_less(const Vec& a, const Vec& b, const Vec& yes, const Vec& no) {
  return EACH(a.lane[i] < b.lane[i] ? yes.lane[i] : no.lane[i]);
}
template <int Distance>
Vec swap(const Vec& v) {
  return EACH(v.lane[i ^ Distance]);
}

// Fills in the offsets that this set's tile reads.
template <int Bits>
void write_offsets(ActivationBlock& block, int zero) {
  block.offset = 0;
  for (int8_t code : block.codes) block.offset -= zero * code;
}

using Codes = uint32_t __attribute__((vector_size(16)));

// Each byte, which is below 16, becomes that entry of the table.
Codes look_up(const uint8_t* table, Codes codes) {
  auto* bytes = reinterpret_cast<uint8_t*>(&codes);
  for (size_t i = 0; i < sizeof codes; ++i) bytes[i] = table[bytes[i]];
  return codes;
}

Codes join_words(const uint16_t* high, const uint16_t* low) {
  Codes joined{};
  for (size_t i = 0; i < sizeof joined / 4; ++i) joined[i] = uint32_t(high[i]) << 16 | low[i];
  return joined;
}
Codes shift_right(Codes codes, int bits) { return codes >> bits; }

// Adds each of a lane's four bytes times a code, in whatever form this set takes that fastest.
int32_t repeat_code(int8_t code) { return code; }
Codes add_byte_products(Codes sums, Codes bytes, int32_t repeated) {
  const Codes pairs = (bytes & 0xff00ff) + (bytes >> 8 & 0xff00ff);
  return sums + ((pairs & 0xffff) + (pairs >> 16)) * uint32_t(repeated);
}

// Each lane is two signed words.
Codes widen_bytes(const uint8_t* bytes) {
  Codes pairs{};
  for (size_t i = 0; i < sizeof pairs / 4; ++i) pairs[i] = bytes[2 * i] | bytes[2 * i + 1] << 16;
  return pairs;
}
Codes add_pair_products(Codes sums, Codes pairs, int32_t pair) {
  for (size_t i = 0; i < sizeof sums / 4; ++i) {
    sums[i] += uint32_t(int16_t(pairs[i]) * int16_t(pair));
    sums[i] += uint32_t(int16_t(pairs[i] >> 16) * int16_t(pair >> 16));
  }
  return sums;
}

Codes scale_low_words(Codes pairs, int16_t factor) {
  return add_pair_products(Codes{}, pairs, uint16_t(factor));
}

}  // namespace
}  // namespace tailrace

#include "../kernels/stores.h"

namespace tailrace {
namespace {

// `Bits` is 8 if the codes may fill their bytes.
template <class Store, int Bits, int Tokens>
void integer_tile(const Tile& tile, Prefetcher) {
  for (int block = 0; block < tile.blocks; ++block) {
    for (int panel = 0; panel < 2; ++panel) {
      uint8_t codes[kSteps * kLineBytes];
      unpack_steps<Store::kBits>(Store::codes(tile.weights, block, panel), 0, Store::kSteps, codes);
      const Vec scales = Store::scales(tile.weights, block, panel);
      for (int token = 0; token < Tokens; ++token) {
        const ActivationBlock& input = tile.input[block * kTileTokens + token];
        const Vec sums = each([&](int row) {
          int32_t sum = input.offset;
          for (int k = 0; k < 4 * Store::kSteps; ++k) {
            sum += codes[k / 4 * kLineBytes + row * 4 + k % 4] * input.codes[k];
          }
          return float(sum);
        });
        float* out = tile.out + token * kStripRows + panel * kPanelRows;
        store(out, fma(sums, mul(scales, splat(input.scale)), load(out)));
      }
    }
  }
}

}  // namespace
}  // namespace tailrace

#include "../kernels/table.h"

const tailrace::Kernels tailrace::kScalarKernels = tailrace::kTable;
