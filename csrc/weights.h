// From a checkpoint's rows to panels, and back.
#pragma once

#include "device.h"

namespace tailrace {

// codes[rows][columns], each with its zero point added, and f16 scales[rows][columns / 32].
void quantise(Device& device, const float* values, int rows, int columns, int bits, uint8_t* codes,
              uint16_t* scales);

// Both fill `out`, which has matrix_bytes() bytes and starts as zeros.
void pack_codes(Device& device, const uint8_t* codes, const uint16_t* scales, WeightType type,
                int rows, int columns, uint8_t* out);
void pack_floats(Device& device, const float* values, WeightType type, int rows, int columns,
                 uint8_t* out);

// One row as the checkpoint had it, less what quantising lost.
void read_row(const Kernels& kernels, const Matrix& matrix, int row, float* out);

}  // namespace tailrace
