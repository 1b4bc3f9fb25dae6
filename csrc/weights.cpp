#include "weights.h"

#include <algorithm>

#include "half.h"

namespace tailrace {
namespace {

// The byte of a 64-byte plane that holds a row's column, and the step that it belongs to.
struct CodePlace {
  int byte, step;
  CodePlace(int row, int column) : byte(row % kPanelRows * 4 + column % 4), step(column / 4) {}
};

void put_code(uint8_t* block, int bits, CodePlace at, int code) {
  if (bits == 8) {
    block[at.step * kLineBytes + at.byte] = uint8_t(code);
    return;
  }
  block[at.step / 2 * kLineBytes + at.byte] |= (code & 15) << at.step % 2 * 4;
  if (bits == 6)
    block[(4 + at.step / 4) * kLineBytes + at.byte] |= (code >> 4 & 3) << at.step % 4 * 2;
}

int get_code(const uint8_t* block, int bits, CodePlace at) {
  if (bits == 8) return block[at.step * kLineBytes + at.byte];
  const int low = block[at.step / 2 * kLineBytes + at.byte] >> at.step % 2 * 4 & 15;
  if (bits == 4) return low;
  return low | (block[(4 + at.step / 4) * kLineBytes + at.byte] >> at.step % 4 * 2 & 3) << 4;
}

// Calls body(first_row, end_row) for each panel.
template <class Body>
void for_each_panel(Device& device, int rows, Body body) {
  device.pool.run(ceil_div(rows, kPanelRows), [&](int panel, int) {
    body(panel * kPanelRows, lesser(rows, (panel + 1) * kPanelRows));
  });
}

}  // namespace

void quantise(Device& device, const float* values, int rows, int columns, int bits, uint8_t* codes,
              uint16_t* scales) {
  for_each_panel(device, rows, [&](int first, int end) {
    for (int start = 0; start < columns; start += kBlock) {
      alignas(kLineBytes) float block[kBlock][kPanelRows] = {};
      uint16_t block_scales[kPanelRows];
      for (int row = first; row < end; ++row) {
        const float* from = values + size_t(row) * columns + start;
        for (int k = 0; k < kBlock; ++k) block[k][row - first] = from[k];
      }
      device.kernels.quantise_weights(&block[0][0], bits, block_scales);
      for (int row = first; row < end; ++row) {
        const size_t at = size_t(row) * columns + start;
        scales[at / kBlock] = block_scales[row - first];
        for (int k = 0; k < kBlock; ++k) {
          codes[at + k] = uint8_t(std::max(0.0f, block[k][row - first] + zero_point(bits)));
        }
      }
    }
  });
}

void pack_codes(Device& device, const uint8_t* codes, const uint16_t* scales, WeightType type,
                int rows, int columns, uint8_t* out) {
  const int bits = bits_of(type);
  for_each_panel(device, rows, [&](int first, int end) {
    uint8_t* panel = out + first / kPanelRows * panel_bytes(type, columns);
    for (int block = 0; block < columns / kBlock; ++block) {
      uint8_t* block_codes = panel + codes_offset(bits, block);
      for (int row = first; row < end; ++row) {
        const size_t at = size_t(row) * columns + block * kBlock;
        reinterpret_cast<uint16_t*>(panel + scales_offset(bits, block))[row - first] =
            scales[at / kBlock];
        for (int k = 0; k < kBlock; ++k) put_code(block_codes, bits, {row, k}, codes[at + k]);
      }
    }
  });
}

void pack_floats(Device& device, const float* values, WeightType type, int rows, int columns,
                 uint8_t* out) {
  for_each_panel(device, rows, [&](int first, int end) {
    for (int column = 0; column < columns; ++column) {
      for (int row = first; row < end; ++row) {
        const float value = values[size_t(row) * columns + column];
        const size_t at = size_t(first) * columns + column * kPanelRows + (row - first);
        if (type == WeightType::f32) {
          reinterpret_cast<float*>(out)[at] = value;
        } else {
          reinterpret_cast<uint16_t*>(out)[at] = to_bf16(value);
        }
      }
    }
  });
}

void read_row(const Kernels& kernels, const Matrix& matrix, int row, float* out) {
  const uint8_t* panel = matrix.data + row / kPanelRows * panel_bytes(matrix.type, matrix.columns);
  const int lane = row % kPanelRows, bits = bits_of(matrix.type);
  if (!is_quantised(matrix.type)) {
    for (int column = 0; column < matrix.columns; ++column) {
      const int at = column * kPanelRows + lane;
      out[column] = bits == 32 ? reinterpret_cast<const float*>(panel)[at]
                               : from_bf16(reinterpret_cast<const uint16_t*>(panel)[at]);
    }
    return;
  }
  for (int block = 0; block < matrix.columns / kBlock; ++block, out += kBlock) {
    const float scale =
        from_f16(reinterpret_cast<const uint16_t*>(panel + scales_offset(bits, block))[lane]);
    const uint8_t* codes = panel + codes_offset(bits, block);
    for (int k = 0; k < kBlock; ++k) {
      out[k] = scale * float(get_code(codes, bits, {row, k}) - zero_point(bits));
    }
    kernels.rotate(out, kBlock);
  }
}

}  // namespace tailrace
