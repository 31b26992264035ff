// One channel of a portable GEMM's output: what turns its totals into values.
#pragma once

#include "device/convert.cuh"
#include "numerics/activation.h"
#include "portable/problem.h"

namespace quantern {

template <class Sum>
class OutputChannel {
 public:
  __device__ OutputChannel(const PortableGemm& gemm, int column) : gemm_(gemm), column_(column) {}

  __device__ bool exists() const { return unsigned(column_) < unsigned(gemm_.out.channels); }

  /// Before `write`.
  __device__ void load(int expert) {
    if (gemm_.out.bias.data != nullptr) bias_ = gemm_.out.bias(0, column_);
    const TotalScales& totals = gemm_.totals;
    if (!totals.channels.present()) return;
    const float* const scale =
        &totals.channels[column_] + expert * gemm_.weights.scale_expert_stride;
    scales_[0] = *scale;
    if (gemm_.weights.gated()) scales_[1] = scale[gemm_.weights.scale_part_stride];
    if (totals.weight_sums.present()) weight_sum_ = totals.weight_sums[column_];
  }

  __device__ Sum& partial(int split, int token) const {
    const int64_t row = int64_t{split} * gemm_.out.tokens + token;
    return static_cast<Sum*>(gemm_.partials)[row * gemm_.out.channels + column_];
  }

  /// `total(part)` is of a token with these scales.
  template <class Total>
  __device__ void write(int target, TotalScales::Token token, Total total) const {
    const GemmOutput& out = gemm_.out;
    const auto code = [&](float value) { return uint16_t(narrow_pair(value, 0, out.dtype)); };
    const auto rounded = [&](float value) { return widen(code(value), out.dtype); };
    float value = value_of(total(0), token, 0) + widen(bias_, out.dtype);
    if (gemm_.weights.gated()) {
      value = rounded(activate<Activation::kSilu>(rounded(value))) *
              rounded(value_of(total(1), token, 1));
    }
    if (out.wide) {
      out.wide_value(target, column_) = value;
    } else {
      out.values(target, column_) = code(value);
    }
  }

 private:
  __device__ float value_of(Sum total, TotalScales::Token token, int part) const {
    if (!gemm_.totals.channels.present()) return total;
    const float sum =
        std::is_same_v<Sum, float> ? float(total) : centered(total, token.zero_point, weight_sum_);
    return scaled(sum, token.scale, scales_[part]);
  }

  const PortableGemm& gemm_;
  int column_;
  uint16_t bias_ = 0;
  float scales_[2] = {};
  int32_t weight_sum_ = 0;
};

}  // namespace quantern
