// Attention over one span of the cache, straight from its pages.
//
// Every sum runs down one lane in the order of dimensions or positions, and a masked position adds
// exactly zero. So a query gets the same bits whichever rows share its tile.
#pragma once

namespace tailrace {
namespace {

constexpr int kTileQueries = 6;
constexpr int kScoreStride = kSpanTokens + kLanes;  // Padded, so rows fall in different cache sets.

// Vectors a row can accumulate at once: a power of two, at most `most`.
constexpr int tile_width(int rows, int most) {
  return most > 1 && rows * most > kVecRegisters ? tile_width(rows, most / 2) : most;
}

// A kernel that reads one half of a page fetches the same part of the half that comes next.
template <int Bits>
INLINE Vec load_and_prefetch(const uint8_t* half, const uint8_t* next, unsigned vector,
                             int column) {
  if (column * Bits % 32 == 0) __builtin_prefetch(next + vector * (kLanes * Bits / 8), 0, 2);
  return load_cached<Bits>(half, vector);
}

template <int Bits, int Rows>
void score_page(const uint8_t* keys, const uint8_t* next, const float* queries, int head_dim,
                float* scores) {
  constexpr int kVectors = kPageTokens / kLanes, kWidth = tile_width(Rows, kVectors);
  UNROLL for (int start = 0; start < kVectors; start += kWidth) {
    Vec sums[Rows][kWidth];
    for_each_cell(sums, [](Vec& sum, int, int) { sum = splat(0.0f); });
    multiply_add(sums, queries, head_dim, head_dim, [&](int d, int c) INLINE_LAMBDA {
      return load_and_prefetch<Bits>(keys, next, d * kVectors + start + c, start + c);
    });
    for_each_cell(sums, [&](Vec& sum, int row, int c) {
      const int token = (start + c) * kLanes;
      if constexpr (Bits <= 8) sum = mul(sum, load_token_scales<Bits>(keys, head_dim, token));
      store(scores + row * kScoreStride + token, sum);
    });
  }
}

template <int Bits, int Rows, int Width>
void mix_page(const uint8_t* values, const uint8_t* next, const float* weights, int tokens,
              int head_dim, int start, float* out) {
  const int vectors = head_dim / kLanes;
  for (; start + Width <= vectors; start += Width) {
    const auto cell = [&](int row, int c) { return out + row * head_dim + (start + c) * kLanes; };
    Vec sums[Rows][Width];
    for_each_cell(sums, [&](Vec& sum, int row, int c) { sum = load(cell(row, c)); });
    multiply_add(sums, weights, kScoreStride, tokens, [&](int token, int c) INLINE_LAMBDA {
      return load_and_prefetch<Bits>(values, next, token * vectors + start + c, c);
    });
    for_each_cell(sums, [&](Vec& sum, int row, int c) { store(cell(row, c), sum); });
  }
  if constexpr (Width > 1) {
    if (start < vectors)
      mix_page<Bits, Rows, 1>(values, next, weights, tokens, head_dim, start, out);
  }
}

// Turns a row's scores into weights. Of the span's positions from `skipped` up to `length`, it sees
// those from `from` up to `seen`.
template <int Bits>
void soften(const HeadView& head, int start, float* scores, int skipped, int from, int seen,
            int length, float softcap, float& peak, float& total) {
  if (from >= seen) from = seen = skipped;
  const int padded = ceil_div(seen, kLanes) * kLanes;
  if (softcap) soft_cap(scores + skipped, padded - skipped, softcap);
  for (int i = skipped; i < from; ++i) scores[i] = -kInfinity;
  for (int i = seen; i < padded; ++i) scores[i] = -kInfinity;
  Vec highest = splat(-kInfinity);
  for (int i = skipped; i < padded; i += kLanes) highest = max(highest, load(scores + i));
  peak = first(max_lanes(highest));
  total = exponentiate(scores + skipped, padded - skipped, peak, 1.0f, scores + skipped);
  if constexpr (Bits <= 8) {
    for (int i = skipped; i < padded; i += kLanes) {
      const uint8_t* values = keys_at(head, start + i) + cache_half_bytes(Bits, head.head_dim);
      const Vec scales = load_token_scales<Bits>(values, head.head_dim, i % kPageTokens);
      store(scores + i, mul(load(scores + i), scales));
    }
  }
  for (int i = seen; i < length; ++i) scores[i] = 0.0f;
}

template <int Bits>
void attend(const HeadView& head, int span, const float* queries, const Sight& sight, int rows,
            Partial& out) {
  alignas(kLineBytes) float scores[kQueryRows * kScoreStride];
  const int start = span * kSpanTokens, dim = head.head_dim, end = sight.visible[rows - 1];
  const int length = lesser(kSpanTokens, end - start);
  const auto within = [&](int position) {
    return position > start ? lesser(position - start, length) : 0;
  };
  const int skipped = within(first_seen(sight, 0)) / kPageTokens * kPageTokens;
  const auto keys = [&](int at) { return keys_at(head, lesser(start + at, end - 1)); };
  const auto values = [&](int at) { return keys(at) + cache_half_bytes(Bits, dim); };
  const auto for_each_tile = [&](auto body) INLINE_LAMBDA {
    for (int row = 0; row < rows; row += kTileQueries) {
      with_constant<kTileQueries>(lesser(kTileQueries, rows - row),
                                  [&]<int Rows>() { body.template operator()<Rows>(row); });
    }
  };

  for (int at = skipped; at < length; at += kPageTokens) {
    const uint8_t* next = at + kPageTokens < length ? keys(at + kPageTokens) : values(skipped);
    for_each_tile([&]<int Rows>(int row) {
      score_page<Bits, Rows>(keys(at), next, queries + row * dim, dim,
                             scores + row * kScoreStride + at);
    });
  }
  for (int row = 0; row < rows; ++row) {
    soften<Bits>(head, start, scores + row * kScoreStride, skipped, within(first_seen(sight, row)),
                 within(sight.visible[row]), length, sight.softcap, out.peak[row], out.total[row]);
  }
  __builtin_memset(out.values, 0, rows * dim * sizeof(float));
  for (int at = skipped; at < length; at += kPageTokens) {
    const uint8_t* next = at + kPageTokens < length ? values(at + kPageTokens) : keys(kSpanTokens);
    for_each_tile([&]<int Rows>(int row) {
      mix_page<Bits, Rows, tile_width(Rows, 4)>(values(at), next, scores + row * kScoreStride + at,
                                                lesser(kPageTokens, length - at), dim, 0,
                                                out.values + row * dim);
    });
  }
}

void attend_span(const HeadView& head, int span, const float* queries, const Sight& sight, int rows,
                 Partial& out) {
  with_cache_bits(head.type,
                  [&]<int Bits>() { attend<Bits>(head, span, queries, sight, rows, out); });
}

void merge_partial(Partial& sum, const Partial& next, int rows, int head_dim) {
  for (int row = 0; row < rows; ++row) {
    if (next.peak[row] == -kInfinity) continue;  // This row sees none of the span.
    const float peak = next.peak[row] > sum.peak[row] ? next.peak[row] : sum.peak[row];
    const Vec keep = exponential(splat(sum.peak[row] - peak));
    const Vec take = exponential(splat(next.peak[row] - peak));
    sum.peak[row] = peak;
    sum.total[row] = sum.total[row] * first(keep) + next.total[row] * first(take);
    for (int i = row * head_dim; i < (row + 1) * head_dim; i += kLanes) {
      store(sum.values + i, fma(load(next.values + i), take, mul(load(sum.values + i), keep)));
    }
  }
}

}  // namespace
}  // namespace tailrace
