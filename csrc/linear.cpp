#include "linear.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace tailrace {
namespace {

constexpr size_t kInputBlockBytes = 256 << 10;  // Input that stays in L2 while the strips go by.
constexpr int kLeastBlockTiles = 8;
constexpr size_t kTaskBytes = 16 << 10;  // Weights worth the cost of claiming a task.

size_t token_bytes(WeightType type, int columns) {
  return is_quantised(type) ? columns / kBlock * sizeof(ActivationBlock) : columns * sizeof(float);
}

// The input in each form that a segment needs, indexed by the weights' bits.
using Prepared = std::array<uint8_t*, 33>;

Prepared prepare(Device& device, const Linear& layer, Rows input, int tokens) {
  const int tiles = ceil_div(tokens, kTileTokens), columns = input.width;
  const size_t form_bytes = size_t(tiles) * kTileTokens * columns * sizeof(float);
  uint8_t* space = device.shared.reserve<uint8_t>(layer.segments.size() * form_bytes);
  Prepared prepared{};
  for (const Matrix& segment : layer.segments) {
    uint8_t*& form = prepared[bits_of(segment.type)];
    if (form) continue;
    form = std::exchange(space, space + form_bytes);
    const size_t bytes = token_bytes(segment.type, columns);
    device.pool.run(tokens, [&](int token, int thread) {
      const float* row = input.row(token);
      if (!layer.norm_weight.empty()) {
        float* normed = device.scratch[thread].floats.as<float>();
        device.kernels.rms_norm(row, layer.norm_weight.data(), columns, layer.norm_epsilon, normed);
        row = normed;
      }
      if (is_quantised(segment.type)) {
        const int slot = token % kTileTokens;
        auto* tile = reinterpret_cast<ActivationBlock*>(form + (token - slot) * bytes);
        device.kernels.quantise_activations(row, columns, bits_of(segment.type), tile + slot);
      } else {
        std::memcpy(form + token * bytes, row, bytes);
      }
    });
  }
  return prepared;
}

void write_strip(const float* strip, int tokens, int count, bool add, Rows output, int first_token,
                 int column) {
  for (int token = 0; token < tokens; ++token, strip += kStripRows) {
    float* __restrict out = output.row(first_token + token) + column;
    if (add) {
      for (int i = 0; i < count; ++i) out[i] += strip[i];
    } else if (count == kStripRows) {
      std::memcpy(out, strip, kStripRows * sizeof(float));
    } else {
      std::copy_n(strip, count, out);
    }
  }
}

}  // namespace

int Linear::output_width(int input_width) const {
  require(!segments.empty(), "a linear layer needs a segment");
  require(
      norm_weight.empty() || (int(norm_weight.size()) == input_width && input_width % kLanes == 0),
      "a norm must be as wide as its input, and a multiple of 16");
  int width = 0;
  for (const Matrix& segment : segments) {
    require(segment.columns == input_width, "a matrix must be as wide as its input");
    width += segment.rows;
  }
  if (combine != Combine::silu_gate) return width;
  require(segments.size() == 2 && segments[0].rows == segments[1].rows,
          "a gate needs two segments of one height");
  return segments[0].rows;
}

void Linear::run(Device& device, Rows input, Rows output, int tokens) const {
  if (tokens == 0) return;
  const int columns = input.width, tiles = ceil_div(tokens, kTileTokens);
  const size_t tile_bytes = kTileTokens * token_bytes(segments[0].type, columns);
  const int blocks =
      ceil_div(tiles, std::max<int>(kLeastBlockTiles, kInputBlockBytes / tile_bytes));
  const int block_tokens = ceil_div(tiles, blocks) * kTileTokens;
  device.reserve_scratch(std::max(columns, 2 * block_tokens * kStripRows),
                         strip_bytes(WeightType::q8, columns));
  const Prepared prepared = prepare(device, *this, input, tokens);

  const bool gated = combine == Combine::silu_gate;
  int strips = 0;
  for (const Matrix& segment : segments) strips += ceil_div(segment.rows, kStripRows);
  if (gated) strips /= 2;
  const int task_strips =
      std::max<int>(1, kTaskBytes / (tiles * strip_bytes(segments[0].type, columns)));
  const int block_tasks = ceil_div(strips, task_strips);

  const auto run_strip = [&](int strip, int first, int count, Device::Scratch& scratch) {
    const auto multiply = [&](const Matrix& matrix, float* out) {
      const uint8_t* form = prepared[bits_of(matrix.type)];
      device.kernels.multiply_strip(matrix, strip, form + first * token_bytes(matrix.type, columns),
                                    count, out, scratch.bytes.as<uint8_t>());
    };
    const Matrix* segment = segments.data();
    int column = 0;
    for (; strip * kStripRows >= segment->rows; ++segment) {
      strip -= ceil_div(segment->rows, kStripRows);
      column += segment->rows;
    }
    float* result = scratch.floats.as<float>();
    multiply(*segment, result);
    if (gated) {
      multiply(segments[1], result + count * kStripRows);
      device.kernels.silu_gate(result, result + count * kStripRows, count * kStripRows);
    }
    write_strip(result, count, lesser(kStripRows, segment->rows - strip * kStripRows),
                combine == Combine::add, output, first, column + strip * kStripRows);
  };

  device.pool.run(ceil_div(tokens, block_tokens) * block_tasks, [&](int task, int thread) {
    const int first = task / block_tasks * block_tokens, start = task % block_tasks * task_strips;
    for (int strip = start; strip < lesser(strips, start + task_strips); ++strip) {
      run_strip(strip, first, lesser(block_tokens, tokens - first), device.scratch[thread]);
    }
  });
}

}  // namespace tailrace
