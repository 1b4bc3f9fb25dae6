// Reading and writing the keys or the values of one head in one page.
#pragma once

namespace tailrace {
namespace {

// Below 8 bits, four vectors share two planes of nibbles and, at 6 bits, one of crumbs.
template <int Bits>
constexpr size_t quad_offset(unsigned vector) {
  return vector / 4 * (Bits / 2 * kLanes);
}
template <int Bits>
constexpr size_t nibbles_offset(unsigned vector) {
  return quad_offset<Bits>(vector) + vector % 4 / 2 * kLanes;
}

// The vector with this index, before its scale.
template <int Bits>
INLINE Vec load_cached(const uint8_t* half, unsigned vector) {
  if constexpr (Bits == 32) {
    return load(reinterpret_cast<const float*>(half) + vector * kLanes);
  } else if constexpr (Bits == 16) {
    return load_f16(halves(half) + vector * kLanes);
  } else {
    Vec code;
    if constexpr (Bits == 8) {
      code = load_bits(half + vector * kLanes, 0, 255);
    } else {
      code = load_bits(half + nibbles_offset<Bits>(vector), vector % 2 * 4, 15);
    }
    if constexpr (Bits == 6) {
      const uint8_t* crumbs = half + quad_offset<Bits>(vector) + 2 * kLanes;
      code = fma(load_bits(crumbs, vector % 4 * 2, 3), splat(16.0f), code);
    }
    return sub(code, splat(zero_point(Bits)));
  }
}

template <int Bits>
INLINE Vec load_token_scales(const uint8_t* half, int head_dim, int token) {
  return load_f16(halves(half + cache_codes_bytes(Bits, head_dim)) + token);
}

INLINE void set_field(uint8_t& byte, int shift, int mask, int value) {
  byte = uint8_t((byte & ~(mask << shift)) | (value & mask) << shift);
}

template <int Bits>
INLINE void store_code(uint8_t* half, unsigned element, int code) {
  const unsigned vector = element / kLanes, lane = element % kLanes;
  if constexpr (Bits == 8) {
    half[element] = uint8_t(code);
  } else {
    set_field(half[nibbles_offset<Bits>(vector) + lane], vector % 2 * 4, 15, code);
  }
  if constexpr (Bits == 6) {
    set_field(half[quad_offset<Bits>(vector) + 2 * kLanes + lane], vector % 4 * 2, 3, code >> 4);
  }
}

// An orthogonal transform that is its own inverse. Keys have a few very large dimensions; rotated,
// one scale serves the whole head.
void rotate(float* vector, int head_dim) {
  const int size = head_dim & -head_dim;
  const Vec norm = splat(1.0f / __builtin_sqrtf(float(size)));
  for (int i = 0; i < head_dim; i += kLanes) {
    store(vector + i, hadamard(mul(load(vector + i), norm)));
  }
  for (int i = 0; i < head_dim; i += size) hadamard_across(vector + i, size / kLanes);
}

// The best of a few scales around the one that maps the extreme value to the lowest code.
template <int Bits>
Vec choose_cache_scale(const float* vector, int head_dim) {
  Vec highest = splat(0.0f), lowest = highest;
  for (int i = 0; i < head_dim; i += kLanes) {
    highest = max(highest, load(vector + i));
    lowest = max(lowest, sub(splat(0.0f), load(vector + i)));
  }
  const float above = first(max_lanes(highest)), below = first(max_lanes(lowest));
  const float extreme = above > below ? above : -below;
  Vec best = splat(0.0f);
  float least_error = kInfinity;
  for (float excess = -1.0f; excess <= 1.5f; excess += 0.5f) {
    const Vec scale = round_to_f16(splat(-extreme / (zero_point(Bits) + excess)));
    const Vec inverse = reciprocal_or_zero(scale);
    Vec squares = splat(0.0f);
    for (int i = 0; i < head_dim; i += kLanes) {
      const Vec value = load(vector + i);
      const Vec residual = sub(value, mul(to_code(value, inverse, Bits), scale));
      squares = fma(residual, residual, squares);
    }
    if (const float error = first(sum_lanes(squares)); error < least_error) {
      least_error = error;
      best = scale;
    }
  }
  return best;
}

// Dimension d goes to element `start + d * stride` of the half.
template <int Bits>
void store_vector(uint8_t* half, const float* vector, int head_dim, int token, int start,
                  int stride) {
  if constexpr (Bits == 32) {
    for (int d = 0; d < head_dim; ++d) {
      reinterpret_cast<float*>(half)[start + d * stride] = vector[d];
    }
  } else if constexpr (Bits == 16) {
    uint16_t rounded[kMaxHeadDim];
    for (int d = 0; d < head_dim; d += kLanes) {
      store_f16(rounded + d, clamp(load(vector + d), -65504.0f, 65504.0f));
    }
    for (int d = 0; d < head_dim; ++d) {
      reinterpret_cast<uint16_t*>(half)[start + d * stride] = rounded[d];
    }
  } else {
    float rotated[kMaxHeadDim];
    __builtin_memcpy(rotated, vector, head_dim * sizeof(float));
    rotate(rotated, head_dim);
    const Vec scale = choose_cache_scale<Bits>(rotated, head_dim);
    const Vec inverse = reciprocal_or_zero(scale);
    int8_t codes[kMaxHeadDim];
    for (int d = 0; d < head_dim; d += kLanes) {
      store_bytes(codes + d, to_code(load(rotated + d), inverse, Bits));
    }
    for (int d = 0; d < head_dim; ++d) {
      store_code<Bits>(half, start + d * stride, codes[d] + zero_point(Bits));
    }
    uint16_t scales[kLanes];
    store_f16(scales, scale);
    reinterpret_cast<uint16_t*>(half + cache_codes_bytes(Bits, head_dim))[token] = scales[0];
  }
}

template <class Body>
INLINE void with_cache_bits(CacheType type, Body body) {
  switch (type) {
    case CacheType::f32:
      return body.template operator()<32>();
    case CacheType::f16:
      return body.template operator()<16>();
    case CacheType::q8:
      return body.template operator()<8>();
    case CacheType::q6:
      return body.template operator()<6>();
    case CacheType::q4:
      return body.template operator()<4>();
  }
}

INLINE uint8_t* keys_at(const HeadView& head, int position) {
  return head.base + head.pages[position / kPageTokens] * head.page_bytes;
}

void store_token(const HeadView& head, int position, const float* key, const float* value) {
  with_cache_bits(head.type, [&]<int Bits>() {
    uint8_t* keys = keys_at(head, position);
    const int token = position % kPageTokens, dim = head.head_dim;
    store_vector<Bits>(keys, key, dim, token, token, kPageTokens);
    store_vector<Bits>(keys + cache_half_bytes(Bits, dim), value, dim, token, token * dim, 1);
  });
}

}  // namespace
}  // namespace tailrace
