// A forward pass, recorded once as a list of operations and then run without crossing into Python.
#pragma once

#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "attention.h"
#include "linear.h"

namespace tailrace {

class Program {
 public:
  // Names rows of floats, one for each token in the batch.
  using Value = int;

  Program(Device& device, Attention attention, int max_tokens);

  // Recording. Each checks its shapes, so that running cannot leave its memory.
  Value embed(const Matrix& table);
  Value linear(Value input, Linear layer);
  void add_linear(Value target, Value input, Linear layer);
  Value attend(Value qkv, int layer);
  // From here on these values hold only the rows that need logits.
  void keep_output_rows(const std::vector<Value>& values);
  // Its memory may serve a later value.
  void release(Value value);

  // Running. A batch that is left unfinished has written only to its own positions in the cache.
  void begin(std::vector<int32_t> tokens, std::vector<Run> runs);
  // Runs operations until the batch is done (true) or `seconds` have passed (false).
  bool advance(double seconds);
  Rows rows(Value value) const;
  int row_count() const { return row_count_; }
  double attention_seconds() const { return attention_seconds_; }

 private:
  Value allocate(int width);

  Device& device_;
  Attention attention_;
  int max_tokens_;
  int vocabulary_ = 0;
  std::vector<std::pair<Region, int>> values_;  // With their widths.
  std::multimap<int, Value> released_;          // By width.
  std::vector<std::function<void()>> operations_;

  std::vector<int32_t> tokens_;
  std::vector<Run> runs_;
  size_t next_ = SIZE_MAX;
  int row_count_ = 0;
  double attention_seconds_ = 0.0;
};

}  // namespace tailrace
