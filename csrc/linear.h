// A linear layer, with the norm before it and the activation or residual after it fused in.
#pragma once

#include <span>
#include <vector>

#include "adapter.h"
#include "norm.h"

namespace tailrace {

// One matrix of a checkpoint. src/tailrace/core/weights.py defines its transforms.
struct Segment {
  std::vector<Matrix> bands;  // Side by side.
  int rows, columns;
  int id = -1;  // What adapters call it.
  std::vector<float> bias = {};
  std::vector<int32_t> order = {};
  std::vector<float> input_factors = {}, output_factors = {};
};

enum class Write { replace, add };

class Linear {
 public:
  // The segments' outputs side by side or, if gated, activation(first) * second. Throws unless the
  // shapes agree.
  Linear(std::vector<Segment> segments, Norm norm = {}, Activation activation = Activation::none,
         bool gated = false, float softcap = 0.0f);

  int input_width() const { return parts_[0].columns; }
  int output_width() const {
    return gated_ ? parts_[0].rows : parts_.back().column + parts_.back().rows;
  }

  // `adapters` has an entry for each token, or none.
  void run(Device& device, Rows input, Rows output, int tokens, Write write = Write::replace,
           std::span<const Adapters* const> adapters = {}) const;

 private:
  struct Part : Segment {
    int column = 0;  // Of its outputs.
    int first_strip = 0, strips = 0;
    // Where each band's input lies, counted in one token's bytes. Alike parts share theirs.
    std::vector<size_t> forms = {};
    bool fills_forms = true;
  };
  struct Batch;

  void plan_forms(Part& part);
  void prepare(const Batch& batch) const;
  void multiply(const Batch& batch, const Part& part, int strip, int first, int count, float* out,
                Destination destination, uint8_t* scratch) const;
  template <class Body>
  void for_each_strip(const Batch& batch, int strips, Body body) const;
  void finish(const Kernels& kernels, float* values, const float* gated_by, int count) const;
  void run_fused(const Batch& batch) const;
  void run_by_rows(const Batch& batch, std::span<const Adapters* const> adapters) const;

  std::vector<Part> parts_;
  Norm norm_;
  Activation activation_;
  bool gated_;
  float softcap_;
  size_t token_bytes_ = 0;  // Of all the forms.
  size_t strip_bytes_ = 0;  // Of the first part.
  int widest_ = 0;          // Of the stored matrices.
  bool needs_rows_ = false;
};

}  // namespace tailrace
