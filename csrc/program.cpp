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

Program::Value Program::embed(const Matrix& table, float scale, std::optional<Matrix> positions) {
  require(operations_.empty(), "the embedding comes first");
  require(table.format.layout != Layout::trellis, "a table cannot be a trellis");
  if (positions) {
    require(positions->columns == table.columns && positions->format.layout != Layout::trellis,
            "positions must be a table as wide as the embedding");
    context_ = positions->rows;
  }
  vocabulary_ = table.rows;
  const Value result = allocate(table.columns);
  operations_.push_back([this, table, scale, positions, out = rows(result)] {
    device_.reserve_scratch(out.width, 0);
    device_.pool.run(row_count_, [&](int index, int thread) {
      float *row = out.row(index), *place = device_.scratch[thread].floats.as<float>();
      read_row(device_.kernels, table, tokens_[index], row);
      for (int i = 0; i < out.width; ++i) row[i] *= scale;
      if (!positions) return;
      read_row(device_.kernels, *positions, positions_[index], place);
      for (int i = 0; i < out.width; ++i) row[i] += place[i];
    });
  });
  return result;
}

Program::Value Program::linear(Value input, Linear layer) {
  require(layer.input_width() == rows(input).width, "a matrix must be as wide as its input");
  const Value result = allocate(layer.output_width());
  operations_.push_back([this, layer = std::move(layer), in = rows(input), out = rows(result)] {
    layer.run(device_, in, out, row_count_, Write::replace, adapters_);
  });
  return result;
}

void Program::add_linear(Value target, Value input, Linear layer) {
  require(layer.input_width() == rows(input).width, "a matrix must be as wide as its input");
  require(layer.output_width() == rows(target).width, "a residual must be as wide as its stream");
  operations_.push_back([this, layer = std::move(layer), in = rows(input), out = rows(target)] {
    layer.run(device_, in, out, row_count_, Write::add, adapters_);
  });
}

void Program::add_mixture(Value target, Mixture mixture) {
  mixture.check(rows(target).width);
  operations_.push_back([this, mixture = std::move(mixture), stream = rows(target)] {
    mixture.run(device_, mixing_, stream, row_count_);
  });
}

void Program::normalise(Value value, Norm norm) {
  norm.check(rows(value).width);
  operations_.push_back([this, norm = std::move(norm), all = rows(value)] {
    device_.pool.run(
        row_count_, [&](int row, int) { norm.apply(device_.kernels, all.row(row), all.row(row)); });
  });
}

void Program::add_normalised(Value target, Value value, Norm norm) {
  require(rows(value).width == rows(target).width, "a residual must be as wide as its stream");
  norm.check(rows(value).width);
  operations_.push_back([this, norm = std::move(norm), in = rows(value), out = rows(target)] {
    device_.reserve_scratch(in.width, 0);
    device_.pool.run(row_count_, [&](int row, int thread) {
      const float* normed =
          norm.apply(device_.kernels, in.row(row), device_.scratch[thread].floats.as<float>());
      for (int i = 0; i < in.width; ++i) out.row(row)[i] += normed[i];
    });
  });
}

Program::Value Program::attend(Value qkv, int layer, AttentionLayer description) {
  const AttentionShape& shape = attention_.shape();
  attention_.describe(layer, std::move(description));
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
    list_adapters(&Run::outputs);
  });
}

void Program::list_adapters(int Run::* rows) {
  adapters_.clear();
  if (std::ranges::all_of(runs_, [](const Run& run) { return run.adapters.empty(); })) return;
  for (const Run& run : runs_) adapters_.insert(adapters_.end(), run.*rows, &run.adapters);
}

void Program::begin(std::vector<int32_t> tokens, std::vector<Run> runs) {
  next_ = SIZE_MAX;
  tokens_ = std::move(tokens);
  runs_ = std::move(runs);
  size_t count = 0;
  for (const Run& run : runs_) {
    require(run.count > 0 && run.outputs >= 0 && run.outputs <= run.count,
            "a run's outputs must be among its tokens");
    require(int64_t(run.position) + run.count <= context_, "a run must lie within the context");
    count += run.count;
  }
  require(count == tokens_.size() && count <= size_t(max_tokens_),
          "the runs must cover the tokens, and fit the program");
  require(
      std::ranges::all_of(tokens_, [&](int token) { return token >= 0 && token < vocabulary_; }),
      "no such token");
  attention_.begin(runs_, device_.pool.threads());
  positions_.clear();
  for (const Run& run : runs_) {
    for (int i = 0; i < run.count; ++i) positions_.push_back(run.position + i);
  }
  list_adapters(&Run::count);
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
