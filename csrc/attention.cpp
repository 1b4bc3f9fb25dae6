#include "attention.h"

#include <cmath>

namespace tailrace {
namespace {

constexpr int kGroupsPerThread = 4;  // With fewer, threads share out each group's spans.

}  // namespace

Attention::Attention(AttentionShape shape, int pages, std::vector<float> frequencies,
                     float amplitude)
    : shape_(shape), pages_(pages), frequencies_(std::move(frequencies)), amplitude_(amplitude) {
  require(shape.layers > 0 && shape.kv_heads > 0 && shape.heads > 0 && pages > 0,
          "attention needs layers, heads and pages");
  require(shape.heads % shape.kv_heads == 0, "KV heads must divide the query heads");
  require(shape.head_dim > 0 && shape.head_dim % kLanes == 0 && shape.head_dim <= kMaxHeadDim,
          "a head must be a multiple of 16 wide, and at most 256");
  require(int(frequencies_.size()) * 2 == shape.head_dim, "one frequency is needed for each pair");
  cache_ = Region(pages * shape.page_bytes());
}

void Attention::begin(const std::vector<Run>& runs, int threads) {
  angles_.clear();
  writes_.clear();
  int row = 0;
  for (const Run& run : runs) {
    const int64_t end = int64_t(run.position) + run.count;
    require(run.position >= 0 && run.count > 0 && end <= int64_t(run.pages.size()) * kPageTokens,
            "a run must lie within its pages");
    for (int32_t page : run.pages) require(page >= 0 && page < pages_, "no such page");
    for (int position = run.position; position < end; ++position, ++row) {
      if (position == run.position || position % kPageTokens == 0) {
        writes_.push_back({&run, row, position, 0});
      }
      ++writes_.back().count;
      // The angle is rounded to a float, as it was when the model was trained.
      for (float frequency : frequencies_) {
        angles_.push_back(float(std::cos(double(position * frequency))) * amplitude_);
      }
      for (float frequency : frequencies_) {
        angles_.push_back(float(std::sin(double(position * frequency))) * amplitude_);
      }
    }
  }
  plan_groups(runs, threads);
}

void Attention::plan_groups(const std::vector<Run>& runs, int threads) {
  groups_.clear();
  tasks_.clear();
  const int sharing = shape_.heads / shape_.kv_heads;
  int row = 0;
  for (const Run& run : runs) {
    for (int kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
      for (int first = 0; first < run.count * sharing; first += kQueryRows) {
        const int queries = lesser(kQueryRows, run.count * sharing - first);
        const int visible = run.position + (first + queries - 1) / sharing + 1;
        groups_.push_back({&run, row, kv_head, first, queries, ceil_div(visible, kSpanTokens), -1});
      }
    }
    row += run.count;
  }
  const bool split = threads > 1 && int(groups_.size()) < kGroupsPerThread * threads;
  int partials = 0;
  for (int index = 0; index < int(groups_.size()); ++index) {
    Group& group = groups_[index];
    if (split && group.spans > 1) {
      group.first_partial = std::exchange(partials, partials + group.spans);
      for (int span = 0; span < group.spans; ++span) tasks_.push_back({index, span});
    } else {
      tasks_.push_back({index, 0});
    }
  }
  partials_.reserve<Partial>(partials);
}

HeadView Attention::view(const Run& run, int layer, int kv_head) const {
  return {cache_.as<uint8_t>() + (size_t(layer) * shape_.kv_heads + kv_head) * shape_.head_bytes(),
          shape_.page_bytes(), run.pages.data(), shape_.head_dim, shape_.cache_type};
}

void Attention::turn(const float* vector, int row, float scale, float* __restrict out) const {
  const int pairs = shape_.head_dim / 2;
  const float *cosines = &angles_[size_t(row) * shape_.head_dim], *sines = cosines + pairs;
  for (int i = 0; i < pairs; ++i) {
    out[i] = (vector[i] * cosines[i] - vector[pairs + i] * sines[i]) * scale;
    out[pairs + i] = (vector[pairs + i] * cosines[i] + vector[i] * sines[i]) * scale;
  }
}

void Attention::store(Device& device, int layer, Rows qkv) {
  const int kv_heads = shape_.kv_heads, dim = shape_.head_dim;
  device.pool.run(int(writes_.size()) * kv_heads, [&](int task, int) {
    const Write& write = writes_[task / kv_heads];
    const HeadView head = view(*write.run, layer, task % kv_heads);
    for (int i = 0; i < write.count; ++i) {
      const float* key = qkv.row(write.row + i) + (shape_.heads + task % kv_heads) * dim;
      float turned[kMaxHeadDim];
      turn(key, write.row + i, 1.0f, turned);
      device.kernels.store_token(head, write.position + i, turned, key + kv_heads * dim);
    }
  });
}

void Attention::attend(const Kernels& kernels, const Task& task, int layer, Rows qkv, Rows output) {
  const Group& group = groups_[task.group];
  const int sharing = shape_.heads / shape_.kv_heads, dim = shape_.head_dim, rows = group.queries;
  const bool rotated = bits_of(shape_.cache_type) <= 8;
  const auto token = [&](int query) { return (group.first_query + query) / sharing; };
  const auto cell = [&](Rows of, int query) {
    const int head = group.kv_head * sharing + (group.first_query + query) % sharing;
    return of.row(group.row + token(query)) + head * dim;
  };

  alignas(kLineBytes) float queries[kQueryRows * kMaxHeadDim];
  int visible[kQueryRows];
  for (int query = 0; query < rows; ++query) {
    float* turned = queries + query * dim;
    turn(cell(qkv, query), group.row + token(query), 1.0f / std::sqrt(float(dim)), turned);
    if (rotated) kernels.rotate(turned, dim);
    visible[query] = group.run->position + token(query) + 1;
  }

  // Spans are always folded from the first to the last, whichever threads computed them.
  const HeadView head = view(*group.run, layer, group.kv_head);
  Partial own[2];
  Partial* sum = own;
  if (group.first_partial < 0) {
    for (int span = 0; span < group.spans; ++span) {
      kernels.attend_span(head, span, queries, visible, rows, own[span > 0]);
      if (span > 0) kernels.merge_partial(*sum, own[1], rows, dim);
    }
  } else {
    sum = partials_.as<Partial>() + group.first_partial;
    kernels.attend_span(head, task.span, queries, visible, rows, sum[task.span]);
    if (__atomic_sub_fetch(&spans_left_[task.group], 1, __ATOMIC_ACQ_REL) > 0) return;
    for (int span = 1; span < group.spans; ++span)
      kernels.merge_partial(*sum, sum[span], rows, dim);
  }

  for (int query = 0; query < rows; ++query) {
    float* out = cell(output, query);
    const float inverse = 1.0f / sum->total[query];
    for (int d = 0; d < dim; ++d) out[d] = sum->values[query * dim + d] * inverse;
    if (rotated) kernels.rotate(out, dim);
  }
}

void Attention::run(Device& device, int layer, Rows qkv, Rows output) {
  store(device, layer, qkv);
  spans_left_.clear();
  for (const Group& group : groups_) spans_left_.push_back(group.spans);
  device.pool.run(int(tasks_.size()),
                  [&](int task, int) { attend(device.kernels, tasks_[task], layer, qkv, output); });
}

}  // namespace tailrace
