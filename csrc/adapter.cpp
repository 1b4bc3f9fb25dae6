#include "adapter.h"

#include "weights.h"

namespace tailrace {
namespace {

constexpr int kMostRank = 1024;

}  // namespace

Adapter::Half Adapter::pack(const float* values, size_t rows, size_t columns) {
  check_shape({Layout::f32}, rows, columns);
  Half half{{}, int(rows), int(columns)};
  half.packed.resize(matrix_bytes({Layout::f32}, half.rows, half.columns) / sizeof(float));
  for (int row = 0; row < half.rows; row += kPanelRows) {
    pack_float_panel(values + row * columns, Layout::f32, lesser(kPanelRows, half.rows - row),
                     half.columns, reinterpret_cast<uint8_t*>(&half.packed[row * columns]));
  }
  return half;
}

void Adapter::add(int segment, const float* first, const float* second, size_t rows, size_t rank,
                  size_t columns) {
  require(rank <= kMostRank, "an adapter's rank is at most 1024");
  pairs_[segment] = {pack(first, rank, columns), pack(second, rows, rank)};
}

void Adapter::apply(const Kernels& kernels, int segment, float factor, const float* input,
                    int columns, float* out, int rows) const {
  const auto found = pairs_.find(segment);
  if (found == pairs_.end()) return;
  const auto& [first, second] = found->second;
  if (first.columns != columns || second.rows != rows) return;
  const auto multiply = [&](const Half& half, const float* in, float* sums) {
    const Matrix matrix{reinterpret_cast<const uint8_t*>(half.packed.data()),
                        {Layout::f32},
                        half.rows,
                        half.columns};
    for (int row = 0; row < half.rows; row += kStripRows) {
      kernels.multiply_strip(matrix, row / kStripRows, in, 1, sums + row, {sums + row, 0}, nullptr);
    }
  };
  float inner[kMostRank] = {};
  multiply(first, input, inner);
  for (int i = 0; i < first.rows; ++i) inner[i] *= factor;
  multiply(second, inner, out);
}

}  // namespace tailrace
