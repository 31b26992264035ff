// The online softmax of a row. Scores are in units of log2.
#pragma once

#include <cfloat>
#include <functional>
#include <type_traits>

#include "device/vector.cuh"

namespace quantern {

struct alignas(8) RowEnd {
  float normalizer;
  float log2_sum;
};

/// The lanes that share the row differ in the bits of their index from kLow to below kHigh.
template <class Weight, int kLow, int kHigh>
class RunningSoftmax {
 public:
  /// Turns `score(0)` to `score(kCount - 1)` into weights. Returns what the earlier ones shrink by.
  template <int kCount, class Score>
  __device__ float absorb(Score score) {
    float peaks[2] = {score(0), score(1)};
#pragma unroll
    for (int i = 2; i < kCount; ++i) peaks[i % 2] = fmaxf(peaks[i % 2], score(i));
    const float own = fmaxf(base_, fmaxf(peaks[0], peaks[1]) - kPeakExponent);
    const float base = over_lanes(own, kLow, kHigh, kLarger);
    const float factor = base_ == kNoBase ? 1 : approximate_exp2(base_ - base);
    sum_ *= factor;
    base_ = base;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum_ += score(i) = weight_of(score(i));
    return factor;
  }

  /// After the first `absorb`, further scores may keep its base, and so need no peak: a lane takes
  /// the `weight_of` each and, unless their sum `is_excessive`, calls `add` with that.
  __device__ float weight_of(float score) const { return approximate_exp2(score - base_); }
  __device__ static bool is_excessive(float sum) { return sum > kHeadroom * (1 << kPeakExponent); }
  __device__ void add(float sum) { sum_ += sum; }

  /// What was subtracted from the scores.
  __device__ float base() const { return base_; }

  /// All lanes of the warp must call this.
  __device__ float sum_of_weights() const { return over_lanes(sum_, kLow, kHigh, std::plus{}); }

  __device__ RowEnd finish(float value_scale) const {
    const float sum = sum_of_weights();
    return {sum == 0 ? 0 : value_scale * approximate_reciprocal(sum),
            base_ + approximate_log2(sum)};
  }

 private:
  /// Finite, so that hidden scores less it are not NaN.
  static constexpr float kNoBase = -FLT_MAX;

  /// FP16 weights reach 2^7 rather than 1, so that fewer small ones are subnormal. For a huge peak
  /// the 7 may round to 8, where 8 could round to 16 and overflow.
  static constexpr int kPeakExponent = std::is_same_v<Weight, __half> ? 7 : 0;
  /// What FP16's range has left above that.
  static constexpr float kHeadroom = 256;

  float base_ = kNoBase;
  float sum_ = 0;  ///< Of the lane's own columns.
};

}  // namespace quantern
