// How products become MLA's scores: their scales, and which of them are hidden.
#pragma once

#include <functional>
#include <numbers>

#include "device/gemm/fragment.cuh"
#include "mla/problem.h"

namespace quantern {

/// Scores are hidden by subtracting this, so that a missing page's NaN reaches every row.
inline constexpr float kHiding = INFINITY;

/// Of a tile with `tokens_left` of its sequence. The thread has `row` and the one 8 further on.
template <int kTokens>
__device__ __forceinline__ void hide_unseen(Fragment<kTokens>& scores, const MlaProblem& problem,
                                            int row, int tokens_left) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int visible = tokens_left - problem.hidden_from(row + 8 * half) - fragment_column(0, 0);
#pragma unroll
    for (int i = 0; i < 2 * scores.kOctets; ++i) {
      if (i / 2 * 8 + i % 2 >= visible) scores.at(i / 2, half, i % 2) -= kHiding;
    }
  }
}

__device__ __forceinline__ float cache_scale(const MlaProblem& problem) {
  return problem.cache.fp8() ? __ldca(problem.cache.scale) : 1;
}

__device__ __forceinline__ float score_scale(const MlaProblem& problem) {
  return problem.softmax_scale * std::numbers::log2e_v<float>;
}

/// Powers of two that bring magnitudes up to `bound` to the top of FP16's range, and back.
struct HalfRange {
  float into;
  float back;

  __device__ explicit HalfRange(float bound) {
    const uint32_t exponent = min(max(__float_as_uint(bound) >> 23, 15U), 254U) - 14;
    into = __uint_as_float((254 - exponent) << 23);
    back = __uint_as_float(exponent << 23);
  }

  /// For a row that four lanes share. A sum of magnitudes is bound enough, and quicker than a
  /// maximum.
  template <int kCount, class Value>
  __device__ static HalfRange of_row(Value value) {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i % 4] += fabsf(value(i));
    return HalfRange(over_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]), 1, 4, std::plus{}));
  }
};

}  // namespace quantern
