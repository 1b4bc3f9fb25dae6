// How weights, activations and the cache lie in memory. Every instruction set reads the same bytes.
//
// Files compiled for different instruction sets include this one, so its functions are `static`:
// the linker must never hand an AVX-512 copy of one to code that runs on an older processor.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tailrace {

constexpr int kLanes = 16;  // Floats in a logical vector, whatever the register width.
constexpr int kLineBytes = 64;

static constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
static constexpr int lesser(int a, int b) { return a < b ? a : b; }

// ---- Weights ----
//
// A matrix is cut into panels of 16 rows, so that a vector holds 16 outputs and no sum runs across
// lanes. Rows are padded to a strip of two panels, the unit of work.
//
// A float panel is [column][16 rows]. A quantised panel is a run of blocks of 32 columns. Two
// blocks share a leading line of f16 scales; their codes follow. A block has eight steps, each
// [16 rows][4 columns] of unsigned codes. Below 8 bits, steps share 64-byte planes: step s has its
// low four bits in plane s / 2 and, at 6 bits, its top two in plane 4 + s / 4.

enum class WeightType : int { f32 = 32, bf16 = 16, q8 = 8, q6 = 6, q4 = 4 };

constexpr int kPanelRows = kLanes;
constexpr int kStripRows = 2 * kPanelRows;
constexpr int kBlock = 32;
constexpr int kSteps = 8;

static constexpr int bits_of(WeightType type) { return static_cast<int>(type); }
static constexpr bool is_quantised(WeightType type) { return bits_of(type) <= 8; }
static constexpr int zero_point(int bits) { return 1 << (bits - 1); }

static constexpr size_t block_pair_bytes(int bits) { return kLineBytes * (1 + 2 * bits); }
static constexpr size_t scales_offset(int bits, unsigned block) {
  return block / 2 * block_pair_bytes(bits) + block % 2 * (kLineBytes / 2);
}
static constexpr size_t codes_offset(int bits, unsigned block) {
  return block / 2 * block_pair_bytes(bits) + kLineBytes * (1 + block % 2 * bits);
}
static constexpr size_t panel_bytes(WeightType type, int columns) {
  return is_quantised(type) ? ceil_div(columns, 2 * kBlock) * block_pair_bytes(bits_of(type))
                            : size_t(columns) * kPanelRows * bits_of(type) / 8;
}
static constexpr size_t strip_bytes(WeightType type, int columns) {
  return 2 * panel_bytes(type, columns);
}
static constexpr size_t matrix_bytes(WeightType type, int rows, int columns) {
  return ceil_div(rows, kStripRows) * strip_bytes(type, columns);
}

struct Matrix {
  const uint8_t* data;
  WeightType type;
  int rows;
  int columns;
};

// ---- Activations ----
//
// Tokens meet a strip six at a time. Quantised input is [tile of six][block][token].
//
// AVX2 adds products in 16 bits for a "run" of steps before it widens them. The quantiser picks
// scales under which no run can overflow, so those sums are exact and equal every other set's.

constexpr int kTileTokens = 6;

static constexpr int run_steps(int bits) { return bits == 8 ? 4 : kSteps; }

struct alignas(16) ActivationBlock {
  int8_t codes[kBlock];
  float scale;
  int32_t offset;  // Cancels the weights' zero point: -zero_point * sum(codes).
  // The same for each run, in wrapping 16 bits: for columns 0 and 1 of its steps, then 2 and 3.
  int16_t run_offsets[kSteps / run_steps(8)][2];
};

// ---- The cache ----
//
// A page holds 32 tokens: [layer][KV head][keys, values]. Keys are [dimension][token] and values
// [token][dimension], so both products of attention run down the lanes with no sum across them.
// Quantised halves are signed codes plus their zero point, followed by one f16 scale a token.
// Their vectors share 16-byte planes in the way that a weight block's steps do.

enum class CacheType : int { f32 = 32, f16 = 16, q8 = 8, q6 = 6, q4 = 4 };

constexpr int kPageTokens = 32;
constexpr int kSpanTokens = 256;  // Softmax is taken a span at a time, at absolute positions.
constexpr int kQueryRows = 24;    // Query vectors that share one pass over the cache.
constexpr int kMaxHeadDim = 256;

static constexpr int bits_of(CacheType type) { return static_cast<int>(type); }
static constexpr size_t cache_codes_bytes(int bits, int head_dim) {
  return size_t(kPageTokens) * head_dim * bits / 8;
}
static constexpr size_t cache_half_bytes(int bits, int head_dim) {
  return cache_codes_bytes(bits, head_dim) + (bits <= 8 ? kLineBytes : 0);
}

// One KV head of one layer, as one sequence sees it.
struct HeadView {
  uint8_t* base;  // This head's keys in page 0.
  size_t page_bytes;
  const int32_t* pages;
  int head_dim;
  CacheType type;
};

// Attention over some of the positions, not yet normalised.
struct alignas(kLineBytes) Partial {
  float values[kQueryRows * kMaxHeadDim];  // [row][head_dim]
  float peak[kQueryRows];
  float total[kQueryRows];
};

}  // namespace tailrace
