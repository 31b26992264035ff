// The checked attention step, as both backends see it.
#pragma once

#include "runtime/rows.h"

namespace quantern {

inline constexpr int kMaxHeadWidth = 128;

/// [B, heads, D].
struct Heads {
  const uint16_t* data = nullptr;
  int64_t strides[3] = {};

  [[nodiscard]] constexpr uint16_t at(int sequence, int head, int column) const {
    return data[sequence * strides[0] + head * strides[1] + column * strides[2]];
  }
};

/// [B, G, L, D], with dense rows.
struct HeadCache {
  uint16_t* data = nullptr;
  int64_t strides[3] = {};

  [[nodiscard]] constexpr uint16_t* row(int sequence, int head, int token) const {
    return data + sequence * strides[0] + head * strides[1] + token * strides[2];
  }
};

struct AttentionProblem {
  int sequences = 0;
  int cache_heads = 0;
  int group = 0;  ///< The query heads that share one of the cache.
  int width = 0;
  int capacity = 0;
  DType dtype = DType::kBFloat16;
  float eps = 0;
  float softmax_scale = 0;
  IndexMatrix lengths;
  HeadCache keys;
  HeadCache values;
  Heads q;
  Heads k;
  Heads v;
  Matrix<uint16_t> out;
  Rows cos;
  Rows sin;
  Rows q_norm;
  Rows k_norm;

  [[nodiscard]] constexpr bool has_room(int length) const {
    return length >= 0 && length < capacity;
  }
  [[nodiscard]] QUANTERN_HOST_DEVICE uint16_t* result(int sequence, int head) const {
    return &out(sequence * cache_heads * group + head, 0);
  }
};

/// Column `index` of a rotated head of kCount columns, or of an evenly spaced choice from one.
template <int kCount>
QUANTERN_HOST_DEVICE float rotated(const float (&head)[kCount], int index, float cos, float sin) {
  const float partner = index < kCount / 2 ? -head[index + kCount / 2] : head[index - kCount / 2];
  return head[index] * cos + partner * sin;
}

/// Returns `use.operator()<D>()` for a head's width.
template <class Use>
auto with_head_width(int width, Use use) {
  if (width == kMaxHeadWidth) return use.template operator()<kMaxHeadWidth>();
  return use.template operator()<kMaxHeadWidth / 2>();
}

}  // namespace quantern
