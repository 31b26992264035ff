// What goes into MLA's softmax, and the way that a piece's results leave.
#pragma once

#include <numbers>

#include "device/mla/pieces.cuh"
#include "device/running_softmax.cuh"
#include "device/vector.cuh"

namespace quantern {

/// Scores are hidden by subtracting this, so that a missing page's NaN reaches every row.
inline constexpr float kHiding = INFINITY;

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

/// Where a piece's results go: the output, or its slot.
template <class T>
class PieceOutput {
 public:
  __device__ PieceOutput(const MlaCall& call, PieceRows rows) : call_(call), rows_(rows) {}

  __device__ DType dtype() const { return rows_.is_partial ? DType::kFloat16 : kDTypeOf<T>; }

  /// The four lanes that share a row call this for kCount values each. They record the row's end
  /// for kUnits runs of 64 columns from `first_unit` on, and get the factor from those values to
  /// `dtype`.
  template <int kCount, int kUnits, class Value>
  __device__ float end_row(int row, RowEnd end, int first_unit, Value value) const {
    const int unit = first_unit + lane_index() % 4;
    const bool records = row < rows_.count && lane_index() % 4 < kUnits;
    if (!rows_.is_partial) {
      if (records && unit == 0 && call_.problem.lse != nullptr)
        call_.problem.lse[rows_.target + row] = end.log2_sum * std::numbers::ln2_v<float>;
      return end.normalizer;
    }
    const HalfRange range = HalfRange::of_row<kCount>(value);
    if (records) {
      call_.partials.scales[int64_t{rows_.target + row} * PartialScales::kPerRow + unit] = {
          end.log2_sum, range.back * end.normalizer};
    }
    return range.into;
  }

  /// Copies the vector at `staged(i)` to `column` of row `first + i · kStep`, for kCount rows.
  template <int kCount, int kStep, class Staged>
  __device__ void store(unsigned first, unsigned column, Staged staged) const {
    uint4 vectors[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) vectors[i] = load_shared<uint4>(staged(i));
    const int64_t stride = rows_.is_partial ? kLatentWidth : call_.problem.out.row_stride;
    uint16_t* target = (rows_.is_partial ? call_.partials.values : call_.problem.out.data) +
                       (rows_.target + first) * stride + column;
#pragma unroll
    for (int i = 0; i < kCount; ++i, target += kStep * stride) {
      if (i * kStep < int(rows_.count - first))
        __stwb(reinterpret_cast<uint4*>(target), vectors[i]);
    }
  }

 private:
  const MlaCall& call_;
  PieceRows rows_;
};

}  // namespace quantern
