#include "program.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "weights.h"

namespace tailrace {
namespace {

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

Program::Program(Device& device, Attention attention, int max_tokens)
    : device_(device), attention_(std::move(attention)), max_tokens_(max_tokens) {
  require(max_tokens > 0, "a program needs room for a token");
}

Program::Value Program::allocate(int width) {
  if (const auto spare = released_.find(width); spare != released_.end()) {
    return released_.extract(spare).mapped();
  }
  values_.emplace_back(Region(sizeof(float) * max_tokens_ * Rows::stride_for(width)), width);
  return Value(values_.size() - 1);
}

void Program::release(Value value) { released_.emplace(rows(value).width, value); }

Rows Program::rows(Value value) const {
  const auto& [region, width] = values_.at(value);
  return {region.as<float>(), width};
}

Program::Value Program::embed(const Matrix& table) {
  require(operations_.empty(), "the embedding comes first");
  vocabulary_ = table.rows;
  const Value result = allocate(table.columns);
  operations_.push_back([this, table, out = rows(result)] {
    device_.pool.run(row_count_, [&](int row, int) {
      read_row(device_.kernels, table, tokens_[row], out.row(row));
    });
  });
  return result;
}

Program::Value Program::linear(Value input, Linear layer) {
  const Value result = allocate(layer.output_width(rows(input).width));
  operations_.push_back([this, layer = std::move(layer), in = rows(input), out = rows(result)] {
    layer.run(device_, in, out, row_count_);
  });
  return result;
}

void Program::add_linear(Value target, Value input, Linear layer) {
  layer.combine = Combine::add;
  require(layer.output_width(rows(input).width) == rows(target).width,
          "a residual must be as wide as its stream");
  operations_.push_back([this, layer = std::move(layer), in = rows(input), out = rows(target)] {
    layer.run(device_, in, out, row_count_);
  });
}

Program::Value Program::attend(Value qkv, int layer) {
  const AttentionShape& shape = attention_.shape();
  require(layer >= 0 && layer < shape.layers, "no such layer in the cache");
  require(rows(qkv).width == (shape.heads + 2 * shape.kv_heads) * shape.head_dim,
          "attention needs queries, keys and values side by side");
  const Value result = allocate(shape.heads * shape.head_dim);
  operations_.push_back([this, layer, in = rows(qkv), out = rows(result)] {
    const double started = now();
    attention_.run(device_, layer, in, out);
    attention_seconds_ += now() - started;
  });
  return result;
}

void Program::keep_output_rows(const std::vector<Value>& values) {
  std::vector<Rows> kept;
  for (Value value : values) kept.push_back(rows(value));
  operations_.push_back([this, kept] {
    int end = 0;
    row_count_ = 0;
    for (const Run& run : runs_) {
      end += run.count;
      for (const Rows& value : kept) {
        std::memmove(value.row(row_count_), value.row(end - run.outputs),
                     sizeof(float) * run.outputs * Rows::stride_for(value.width));
      }
      row_count_ += run.outputs;
    }
  });
}

void Program::begin(std::vector<int32_t> tokens, std::vector<Run> runs) {
  next_ = SIZE_MAX;
  tokens_ = std::move(tokens);
  runs_ = std::move(runs);
  size_t count = 0;
  for (const Run& run : runs_) {
    require(run.count > 0 && run.outputs >= 0 && run.outputs <= run.count,
            "a run's outputs must be among its tokens");
    count += run.count;
  }
  require(count == tokens_.size() && count <= size_t(max_tokens_),
          "the runs must cover the tokens, and fit the program");
  require(
      std::ranges::all_of(tokens_, [&](int token) { return token >= 0 && token < vocabulary_; }),
      "no such token");
  attention_.begin(runs_, device_.pool.threads());
  row_count_ = int(count);
  attention_seconds_ = 0.0;
  next_ = 0;
}

bool Program::advance(double seconds) {
  require(next_ <= operations_.size(), "no batch has begun");
  const double deadline = now() + seconds;
  while (next_ < operations_.size()) {
    operations_[next_++]();
    if (now() > deadline) break;
  }
  return next_ == operations_.size();
}

}  // namespace tailrace
