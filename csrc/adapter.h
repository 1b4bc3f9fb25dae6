// LoRA: a low-rank term that is added to some segments, for the rows that ask for it.
#pragma once

#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "device.h"

namespace tailrace {

class Adapter {
 public:
  // Copies first[rank][columns] and second[rows][rank].
  void add(int segment, const float* first, const float* second, size_t rows, size_t rank,
           size_t columns);

  // out += factor * second * first * input, if it has a pair of this size for the segment. `out`
  // is padded to a whole strip.
  void apply(const Kernels& kernels, int segment, float factor, const float* input, int columns,
             float* out, int rows) const;

 private:
  struct Half {
    std::vector<float> packed;
    int rows, columns;
  };
  static Half pack(const float* values, size_t rows, size_t columns);

  std::unordered_map<int, std::pair<Half, Half>> pairs_;
};

using Adapters = std::vector<std::pair<std::shared_ptr<Adapter>, float>>;  // With their factors.

}  // namespace tailrace
