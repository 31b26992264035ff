#pragma once

#include "numerics/common.h"

#ifdef __CUDACC__
#include "ptx/instructions.cuh"
#endif

namespace quantern {

/// IEEE division of many values by one divisor. On the GPU that is a product and one correction,
/// which holds while the divisor's reciprocal, the quotient and the remainder are normal numbers.
class Division {
 public:
  Division() = default;

  QUANTERN_HOST_DEVICE explicit Division(float divisor) : divisor_(divisor) {
#ifdef __CUDA_ARCH__
    const float estimate = approximate_reciprocal(divisor);
    reciprocal_ = fmaf(fmaf(-divisor, estimate, 1), estimate, estimate);
#else
    reciprocal_ = 1 / divisor;
#endif
  }

  static constexpr Division by_constant(float divisor) {
    Division division;
    division.divisor_ = divisor;
    division.reciprocal_ = 1 / divisor;
    return division;
  }

  [[nodiscard]] QUANTERN_HOST_DEVICE float divisor() const { return divisor_; }

  QUANTERN_HOST_DEVICE float operator()(float value) const {
#ifdef __CUDA_ARCH__
    // The excess is subtracted, rather than a remainder added, to keep the sign of -0.
    const float estimate = value * reciprocal_;
    const float excess = fmaf(estimate, divisor_, -value);
    return fmaf(-excess, reciprocal_, estimate);
#else
    return value / divisor_;
#endif
  }

 private:
  float divisor_ = 1;
  float reciprocal_ = 1;
};

}  // namespace quantern
