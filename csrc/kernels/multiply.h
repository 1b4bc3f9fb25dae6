// A strip of weights times a batch of tokens.
#pragma once

namespace tailrace {
namespace {

constexpr int kUnpackFromTiles = 3;  // Below this, unpacking in the tile is cheaper than a copy.
constexpr int kNarrow = 6;           // One tile serves all unpacked codes of up to this many bits.

// Widens a strip's codes to bytes, once for all the tiles that will read them.
template <int Bits>
void unpack_strip(const uint8_t* strip, size_t panel_bytes, int blocks, uint8_t* __restrict out) {
  for (int panel = 0; panel < 2; ++panel) {
    const uint8_t* from = strip + panel * panel_bytes;
    for (int block = 0; block < blocks; ++block) {
      __builtin_memcpy(out + scales_offset(8, block), from + scales_offset(Bits, block),
                       kLineBytes / 2);
      unpack_steps<Bits>(from + codes_offset(Bits, block), 0, kSteps, out + codes_offset(8, block));
    }
    out += paired_panel_bytes(8, blocks * kBlock);
  }
}

template <int Stored, int Bits>
void run_tiles(Tile tile, int tokens, Prefetcher ahead) {
  for (int first = 0; first < tokens; first += kTileTokens) {
    with_constant<kTileTokens>(lesser(kTileTokens, tokens - first), [&]<int Tokens>() {
      integer_tile<Paired<Stored>, Bits, Tokens>(tile, ahead);
    });
    ahead.next += 2 * tile.blocks * ahead.stride;
    tile.input += tile.blocks * kTileTokens;
    tile.out += kTileTokens * kStripRows;
  }
}

template <int Bits>
void multiply_paired(const Matrix& matrix, const uint8_t* strip, const ActivationBlock* input,
                     int tokens, float* out, uint8_t* scratch) {
  const int tiles = ceil_div(tokens, kTileTokens);
  Tile tile{strip, paired_panel_bytes(Bits, matrix.columns), input, matrix.columns / kBlock, out};
  // A tile advances the prefetcher once for each block of each panel. A lone tile keeps just ahead
  // of itself; several share out the next strip, so that memory is busy for all of their time.
  const Prefetcher ahead{strip + (tiles == 1 ? kPrefetchBytes : 2 * tile.panel_bytes),
                         ceil_div(block_pair_bytes(Bits) / 2, tiles)};
  if constexpr (Bits < 8) {
    if (tiles >= kUnpackFromTiles) {
      unpack_strip<Bits>(strip, tile.panel_bytes, tile.blocks, scratch);
      tile.weights = scratch;
      tile.panel_bytes = paired_panel_bytes(8, matrix.columns);
      return run_tiles<8, kNarrow>(tile, tokens, ahead);
    }
  }
  run_tiles<Bits, Bits>(tile, tokens, ahead);
}

auto block_multiplier(const Format& format) {
  if (is_paired(format)) {
    return format.bits == 8   ? multiply_paired<8>
           : format.bits == 6 ? multiply_paired<6>
                              : multiply_paired<4>;
  }
  if (block_columns(format) == kLanes) return multiply_grouped<kSteps / 2, kNarrow>;
  return level_bits(format) == 8 ? multiply_grouped<kSteps, 8> : multiply_grouped<kSteps, kNarrow>;
}

auto trellis_multiplier(Codebook codebook) {
  if (codebook == Codebook::mul1) return multiply_mul1;
  return codebook == Codebook::mcg ? multiply_halves<Codebook::mcg>
                                   : multiply_halves<Codebook::three_inst>;
}

void multiply_strip(const Matrix& matrix, int index, const void* input, int tokens, float* out,
                    uint8_t* scratch) {
  const int columns = matrix.columns;
  const uint8_t* strip = matrix.data + index * strip_bytes(matrix.format, columns);
  const float* floats = static_cast<const float*>(input);
  switch (matrix.format.layout) {
    case Layout::f32:
      return multiply_floats<Layout::f32>(strip, columns, floats, columns, tokens, out);
    case Layout::f16:
      return multiply_floats<Layout::f16>(strip, columns, floats, columns, tokens, out);
    case Layout::bf16:
      return multiply_floats<Layout::bf16>(strip, columns, floats, columns, tokens, out);
    case Layout::blocks:
      return block_multiplier(matrix.format)(
          matrix, strip, static_cast<const ActivationBlock*>(input), tokens, out, scratch);
    case Layout::trellis:
      trellis_multiplier(matrix.format.codebook)(matrix, strip, input, tokens, out, scratch);
      return put_rows_in_order(out, tokens);
  }
}

}  // namespace
}  // namespace tailrace
