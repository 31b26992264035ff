// The sums of wgmma and of mma.sync, which a warp holds in the same way.
#pragma once

#include <type_traits>

#include "device/thread.cuh"

namespace quantern {

/// A thread's share of a product with kColumns: two rows, and two of every 8 columns.
template <int kColumns, class T = float>
struct Fragment {
  static constexpr int kOctets = kColumns / 8;
  T values[kColumns / 2];

  __device__ T& at(int octet, int half, int odd) { return values[4 * octet + 2 * half + odd]; }

  /// This rounds on its own, so that all kernels do the same, whatever they add next.
  __device__ void scale_rows(float2 factors) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i)
      values[i] = __fmul_rn(values[i], i / 2 % 2 == 0 ? factors.x : factors.y);
  }
};

__device__ __forceinline__ int fragment_column(int octet, int odd) {
  return octet * 8 + lane_index() % 4 * 2 + odd;
}

template <class Code>
using SumOf = std::conditional_t<std::is_same_v<Code, int8_t>, int32_t, float>;

/// Adds a block's scaled sums to FP32 totals, since FP8 wgmma keeps only about 13 bits. Both
/// kernels round the same way here, which the batch-invariant mode relies on.
template <int kTotalColumns, int kColumns, class ColumnScale>
__device__ __forceinline__ void promote(Fragment<kTotalColumns>& totals, int first_column,
                                        Fragment<kColumns>& sums, const float (&row_scales)[2],
                                        ColumnScale column_scale) {
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) {
    const float scale = row_scales[i / 2 % 2] * column_scale(i / 4, i % 2);
    float& total = totals.values[first_column / 2 + i];
    total = fmaf(sums.values[i], scale, total);
  }
}

}  // namespace quantern
