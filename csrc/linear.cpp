#include "linear.h"

#include <algorithm>
#include <cstring>
#include <tuple>

namespace tailrace {
namespace {

constexpr size_t kInputBlockBytes = 256 << 10;  // Input that stays in L2 while the strips go by.
constexpr int kLeastBlockTiles = 8;
constexpr size_t kTaskBytes = 16 << 10;  // Weights worth the cost of claiming a task.

bool takes_codes(const Matrix& band) { return band.format.layout == Layout::blocks; }
bool is_trellis(const Matrix& band) { return band.format.layout == Layout::trellis; }

size_t token_bytes(const Matrix& band) {
  if (is_trellis(band)) return band.columns / kHadamardSpan * sizeof(TrellisInput);
  return takes_codes(band) ? band.columns / block_columns(band.format) * sizeof(ActivationBlock)
                           : band.columns * sizeof(float);
}

bool takes_same_input(const Segment& one, const Segment& other) {
  const auto plain = [](const Segment& s) {
    return s.bands.size() == 1 && s.order.empty() && s.input_factors.empty() &&
           !is_trellis(s.bands[0]);
  };
  const auto form = [](const Matrix& band) {
    const Format& f = band.format;
    return takes_codes(band) ? std::tuple(level_bits(f), block_columns(f), f.rotated, f.minimums)
                             : std::tuple(0, 0, false, false);
  };
  return plain(one) && plain(other) && form(one.bands[0]) == form(other.bands[0]);
}

// Returns how many columns it stores.
int check(const Segment& s) {
  require(!s.bands.empty() && s.rows > 0 && s.columns > 0, "a segment needs a band");
  int64_t columns = 0;
  for (const Matrix& band : s.bands) {
    require(band.rows == s.bands[0].rows, "a segment's bands must be of one height");
    require(!is_trellis(band) || s.bands.size() == 1, "a trellis stands alone");
    columns += band.columns;
  }
  const auto fits = [](const std::vector<float>& factors, int64_t stored, int size) {
    return factors.empty()
               ? stored == size
               : stored == int64_t(factors.size()) && stored >= size && stored % kHadamardSpan == 0;
  };
  require(
      fits(s.input_factors, columns, s.columns) && fits(s.output_factors, s.bands[0].rows, s.rows),
      "a segment's bands must cover it");
  require(s.bias.empty() || int(s.bias.size()) == s.rows, "a bias needs a value for each row");
  const auto within = [&](int32_t column) { return column >= 0 && column < s.columns; };
  require(s.order.empty() || (int(s.order.size()) == s.columns && s.input_factors.empty() &&
                              std::ranges::all_of(s.order, within)),
          "an order must name a column for each column");
  return int(columns);
}

void rotate_spans(const Kernels& kernels, float* values, size_t count) {
  for (size_t i = 0; i < count; i += kHadamardSpan) kernels.rotate(values + i, kHadamardSpan);
}

// Returns `out`, or `row` if there is nothing to do.
const float* transform_input(const Kernels& kernels, const Segment& s, const float* row,
                             float* __restrict out) {
  if (!s.order.empty()) {
    for (int i = 0; i < s.columns; ++i) out[i] = row[s.order[i]];
    return out;
  }
  if (s.input_factors.empty()) return row;
  for (int i = 0; i < s.columns; ++i) out[i] = row[i] * s.input_factors[i];
  std::fill(out + s.columns, out + s.input_factors.size(), 0.0f);
  rotate_spans(kernels, out, s.input_factors.size());
  return out;
}

void write_values(const float* values, int count, Write write, float* __restrict out) {
  if (write == Write::add) {
    for (int i = 0; i < count; ++i) out[i] += values[i];
  } else if (count == kStripRows) {
    std::memcpy(out, values, kStripRows * sizeof(float));
  } else {
    std::copy_n(values, count, out);
  }
}

}  // namespace

struct Linear::Batch {
  Device& device;
  Rows input, output;
  int tokens;
  Write write;
  int block_tokens;  // That meet a strip before the next strip is begun.
  uint8_t* forms;

  uint8_t* form(const Part& part, size_t band, int first_token) const {
    return forms + part.forms[band] * ceil_div(tokens, kTileTokens) * kTileTokens +
           first_token * token_bytes(part.bands[band]);
  }
};

Linear::Linear(std::vector<Segment> segments, Norm norm, Activation activation, bool gated,
               float softcap)
    : norm_(std::move(norm)), activation_(activation), gated_(gated), softcap_(softcap) {
  require(!segments.empty(), "a linear layer needs a segment");
  require(!gated || (segments.size() == 2 && segments[0].rows == segments[1].rows),
          "a gate needs two segments of one height");
  norm_.check(segments[0].columns);
  int column = 0, strip = 0;
  for (Segment& segment : segments) {
    require(segment.columns == segments[0].columns, "segments must be of one width");
    widest_ = std::max(widest_, check(segment));
    needs_rows_ |= !segment.output_factors.empty();
    const int strips = ceil_div(segment.bands[0].rows, kStripRows);
    Part part{std::move(segment), column, strip, strips};
    plan_forms(part);
    column += part.rows;
    strip += strips;
    parts_.push_back(std::move(part));
  }
  for (const Matrix& band : parts_[0].bands) strip_bytes_ += strip_bytes(band.format, band.columns);
}

void Linear::plan_forms(Part& part) {
  for (const Part& earlier : parts_) {
    if (takes_same_input(part, earlier)) {
      part.forms = earlier.forms;
      part.fills_forms = false;
      return;
    }
  }
  for (const Matrix& band : part.bands) {
    part.forms.push_back(token_bytes_);
    token_bytes_ +=
        ceil_div(int(token_bytes(band)), alignof(ActivationBlock)) * alignof(ActivationBlock);
  }
}

void Linear::prepare(const Batch& batch) const {
  const Kernels& kernels = batch.device.kernels;
  batch.device.pool.run(batch.tokens, [&](int token, int thread) {
    float* spare = batch.device.scratch[thread].floats.as<float>();
    const float* normed = norm_.apply(kernels, batch.input.row(token), spare);
    for (const Part& part : parts_) {
      if (!part.fills_forms) continue;
      const float* row = transform_input(kernels, part, normed, spare + widest_);
      for (size_t index = 0; index < part.bands.size(); row += part.bands[index++].columns) {
        const Matrix& band = part.bands[index];
        if (takes_codes(band)) {
          const int slot = token % kTileTokens;
          auto* tile = reinterpret_cast<ActivationBlock*>(batch.form(part, index, token - slot));
          kernels.quantise_activations(row, band.columns, band.format, tile + slot);
        } else if (is_trellis(band)) {
          auto* chunks = reinterpret_cast<TrellisInput*>(batch.form(part, index, token));
          kernels.prepare_for_trellis(row, band.columns, band.format.codebook, chunks);
        } else {
          std::memcpy(batch.form(part, index, token), row, token_bytes(band));
        }
      }
    }
  });
}

void Linear::multiply(const Batch& batch, const Part& part, int strip, int first, int count,
                      float* out, Destination destination, uint8_t* scratch) const {
  std::fill_n(out, count * kStripRows, 0.0f);
  for (size_t band = 0; band < part.bands.size(); ++band) {
    batch.device.kernels.multiply_strip(part.bands[band], strip, batch.form(part, band, first),
                                        count, out, destination, scratch);
  }
}

// Calls body(part, its strip, first token, tokens, floats, bytes) for the first `strips` of all.
template <class Body>
void Linear::for_each_strip(const Batch& batch, int strips, Body body) const {
  const int tokens = batch.tokens, block_tokens = batch.block_tokens;
  const int task_strips =
      std::max<int>(1, kTaskBytes / (ceil_div(tokens, kTileTokens) * strip_bytes_));
  const int block_tasks = ceil_div(strips, task_strips);
  batch.device.pool.run(ceil_div(tokens, block_tokens) * block_tasks, [&](int task, int thread) {
    const int first = task / block_tasks * block_tokens, start = task % block_tasks * task_strips;
    Device::Scratch& scratch = batch.device.scratch[thread];
    const Part* part = parts_.data();
    for (int strip = start; strip < lesser(strips, start + task_strips); ++strip) {
      while (strip >= part->first_strip + part->strips) ++part;
      body(*part, strip - part->first_strip, first, lesser(block_tokens, tokens - first),
           scratch.floats.as<float>(), scratch.bytes.as<uint8_t>());
    }
  });
}

void Linear::finish(const Kernels& kernels, float* values, const float* gated_by, int count) const {
  if (gated_by || activation_ != Activation::none)
    kernels.activate(activation_, values, gated_by, count);
  if (softcap_) kernels.soft_cap(values, count, softcap_);
}

// Each strip goes to the output as soon as it is computed.
void Linear::run_fused(const Batch& batch) const {
  const int strips = gated_ ? parts_[0].strips : parts_.back().first_strip + parts_.back().strips;
  for_each_strip(
      batch, strips,
      [&](const Part& part, int strip, int first, int count, float* values, uint8_t* scratch) {
        const int row = strip * kStripRows, rows = lesser(kStripRows, part.rows - row);
        const Destination destination{batch.output.row(first) + part.column + row,
                                      size_t(Rows::stride_for(batch.output.width))};
        const auto biased_product = [&](const Part& of, float* out) {
          multiply(batch, of, strip, first, count, out, destination, scratch);
          for (int token = 0; !of.bias.empty() && token < count; ++token) {
            write_values(&of.bias[row], rows, Write::add, out + token * kStripRows);
          }
          return out;
        };
        biased_product(part, values);
        const float* gated_by =
            gated_ ? biased_product(parts_[1], values + count * kStripRows) : nullptr;
        finish(batch.device.kernels, values, gated_by, count * kStripRows);
        for (int token = 0; token < count; ++token) {
          write_values(values + token * kStripRows, rows, batch.write,
                       batch.output.row(first + token) + part.column + row);
        }
      });
}

// For transforms and adapters, which need whole rows. Without those it gives the same bits.
void Linear::run_by_rows(const Batch& batch, std::span<const Adapters* const> adapters) const {
  Device& device = batch.device;
  const int strips = parts_.back().first_strip + parts_.back().strips, width = strips * kStripRows;
  const Rows products{device.products.reserve<float>(size_t(batch.tokens) * width), width};
  const auto of = [&](const Part& part, int token) {
    return products.row(token) + part.first_strip * kStripRows;
  };

  for_each_strip(
      batch, strips,
      [&](const Part& part, int strip, int first, int count, float* values, uint8_t* scratch) {
        multiply(batch, part, strip, first, count, values,
                 {of(part, first) + strip * kStripRows, size_t(width)}, scratch);
        for (int token = 0; token < count; ++token) {
          write_values(values + token * kStripRows, kStripRows, Write::replace,
                       of(part, first + token) + strip * kStripRows);
        }
      });
  device.pool.run(batch.tokens, [&](int token, int thread) {
    const bool adapted = !adapters.empty() && !adapters[token]->empty();
    const float* input = batch.input.row(token);
    if (adapted)
      input = norm_.apply(device.kernels, input, device.scratch[thread].floats.as<float>());
    for (const Part& part : parts_) {
      float* values = of(part, token);
      rotate_spans(device.kernels, values, part.output_factors.size());
      for (size_t i = 0; i < part.output_factors.size(); ++i) values[i] *= part.output_factors[i];
      if (adapted) {
        for (const auto& [adapter, factor] : *adapters[token]) {
          adapter->apply(device.kernels, part.id, factor, input, part.columns, values, part.rows);
        }
      }
      write_values(part.bias.data(), int(part.bias.size()), Write::add, values);
    }
    for (const Part& part : std::span(parts_).first(gated_ ? 1 : parts_.size())) {
      finish(device.kernels, of(part, token), gated_ ? of(parts_[1], token) : nullptr,
             Rows::stride_for(part.rows));
      write_values(of(part, token), part.rows, batch.write, batch.output.row(token) + part.column);
    }
  });
}

void Linear::run(Device& device, Rows input, Rows output, int tokens, Write write,
                 std::span<const Adapters* const> adapters) const {
  if (tokens == 0) return;
  const int tiles = ceil_div(tokens, kTileTokens);
  size_t tile_bytes = 0;
  for (const Matrix& band : parts_[0].bands) tile_bytes += kTileTokens * token_bytes(band);
  const int blocks =
      ceil_div(tiles, std::max<int>(kLeastBlockTiles, kInputBlockBytes / tile_bytes));
  const int block_tokens = ceil_div(tiles, blocks) * kTileTokens;
  device.reserve_scratch(2 * std::max(widest_, block_tokens * kStripRows),
                         strip_scratch_bytes(widest_));
  uint8_t* forms = device.inputs.reserve<uint8_t>(token_bytes_ * tiles * kTileTokens);
  const Batch batch{device, input, output, tokens, write, block_tokens, forms};
  prepare(batch);
  if (needs_rows_ || !adapters.empty()) {
    run_by_rows(batch, adapters);
  } else {
    run_fused(batch);
  }
}

}  // namespace tailrace
