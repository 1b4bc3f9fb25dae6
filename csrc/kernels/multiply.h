// A strip of weights times a batch of tokens.
#pragma once

namespace tailrace {
namespace {

constexpr int kPrefetchBytes = 2048;
constexpr int kUnpackFromTiles = 3;  // Below this, unpacking in the tile is cheaper than a copy.

// Widens a strip's codes to bytes, once for all the tiles that will read them.
template <int Bits>
void unpack_strip(const uint8_t* strip, size_t panel_bytes, int blocks, uint8_t* __restrict out) {
  for (int panel = 0; panel < 2; ++panel) {
    const uint8_t* from = strip + panel * panel_bytes;
    for (int block = 0; block < blocks; ++block) {
      __builtin_memcpy(out + scales_offset(8, block), from + scales_offset(Bits, block),
                       kLineBytes / 2);
      unpack_block<Bits>(from + codes_offset(Bits, block), out + codes_offset(8, block));
    }
    out += tailrace::panel_bytes(WeightType::q8, blocks * kBlock);
  }
}

template <int Stored, int Bits>
void run_tiles(Tile tile, int tokens, Prefetcher ahead) {
  for (int first = 0; first < tokens; first += kTileTokens) {
    with_constant<kTileTokens>(lesser(kTileTokens, tokens - first), [&]<int Tokens>() {
      integer_tile<Stored, Bits, Tokens>(tile, ahead);
    });
    ahead.next += 2 * tile.blocks * ahead.stride;
    tile.input += tile.blocks * kTileTokens;
    tile.out += kTileTokens * kStripRows;
  }
}

template <int Bits>
void multiply_quantised(const Matrix& matrix, const uint8_t* strip, const void* input, int tokens,
                        float* out, uint8_t* scratch) {
  const int tiles = ceil_div(tokens, kTileTokens);
  Tile tile{strip, panel_bytes(matrix.type, matrix.columns),
            static_cast<const ActivationBlock*>(input), matrix.columns / kBlock, out};
  // A tile advances the prefetcher once for each block of each panel. A lone tile keeps just ahead
  // of itself; several share out the next strip, so that memory is busy for all of their time.
  const Prefetcher ahead{strip + (tiles == 1 ? kPrefetchBytes : 2 * tile.panel_bytes),
                         ceil_div(block_pair_bytes(Bits) / 2, tiles)};
  if constexpr (Bits < 8) {
    if (tiles >= kUnpackFromTiles) {
      unpack_strip<Bits>(strip, tile.panel_bytes, tile.blocks, scratch);
      tile.weights = scratch;
      tile.panel_bytes = panel_bytes(WeightType::q8, matrix.columns);
      return run_tiles<8, Bits>(tile, tokens, ahead);
    }
  }
  run_tiles<Bits, Bits>(tile, tokens, ahead);
}

template <class Element>
void multiply_floats(const uint8_t* strip, int columns, const float* input, int tokens,
                     float* out) {
  for (int panel = 0; panel < 2; ++panel) {
    const Element* weights = reinterpret_cast<const Element*>(strip) + panel * columns * kLanes;
    for (int first = 0; first < tokens; first += kTileTokens) {
      with_constant<kTileTokens>(lesser(kTileTokens, tokens - first), [&]<int Tokens>() {
        Vec sums[Tokens][1];
        for_each_cell(sums, [](Vec& sum, int, int) { sum = splat(0.0f); });
        multiply_add(sums, input + size_t(first) * columns, columns, columns,
                     [&](int k, int) INLINE_LAMBDA {
                       const Element* column = weights + k * kLanes;
                       __builtin_prefetch(column + kPrefetchBytes / sizeof(Element), 0, 2);
                       if constexpr (sizeof(Element) == 4) {
                         return load(column);
                       } else {
                         return load_bf16(column);
                       }
                     });
        for_each_cell(sums, [&](Vec& sum, int token, int) {
          store(out + (first + token) * kStripRows + panel * kLanes, sum);
        });
      });
    }
  }
}

void multiply_strip(const Matrix& matrix, int index, const void* input, int tokens, float* out,
                    uint8_t* scratch) {
  const uint8_t* strip = matrix.data + index * strip_bytes(matrix.type, matrix.columns);
  const float* floats = static_cast<const float*>(input);
  switch (matrix.type) {
    case WeightType::f32:
      return multiply_floats<float>(strip, matrix.columns, floats, tokens, out);
    case WeightType::bf16:
      return multiply_floats<uint16_t>(strip, matrix.columns, floats, tokens, out);
    case WeightType::q8:
      return multiply_quantised<8>(matrix, strip, input, tokens, out, scratch);
    case WeightType::q6:
      return multiply_quantised<6>(matrix, strip, input, tokens, out, scratch);
    case WeightType::q4:
      return multiply_quantised<4>(matrix, strip, input, tokens, out, scratch);
  }
}

}  // namespace
}  // namespace tailrace
