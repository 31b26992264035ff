// The way that a piece's results leave.
#pragma once

#include <numbers>

#include "device/mla/pieces.cuh"
#include "device/mla/score_rules.cuh"
#include "device/running_softmax.cuh"
#include "device/vector.cuh"

namespace quantern {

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
