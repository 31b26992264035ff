#pragma once

#include <cmath>

#include "numerics/common.h"
#include "quantern/row_op.h"

#ifdef __CUDACC__
#include "ptx/instructions.cuh"
#endif

namespace quantern {

QUANTERN_HOST_DEVICE float sigmoid(float value) {
#ifdef __CUDA_ARCH__
  constexpr float kLog2E = 1.4426950409F;
  return approximate_reciprocal(1 + approximate_exp2(value * -kLog2E));
#else
  return 1 / (1 + std::exp(-value));
#endif
}

template <Activation kActivation>
QUANTERN_HOST_DEVICE float activate(float gate) {
  if constexpr (kActivation == Activation::kSilu) {
    return gate * sigmoid(gate);
  } else if constexpr (kActivation == Activation::kGelu) {
    constexpr float kSqrtHalf = 0.7071067812F;
    return gate * fmaf(erff(gate * kSqrtHalf), 0.5F, 0.5F);
  } else {
    // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel below zero.
    constexpr float kLinear = 1.5957691216F;
    return gate * sigmoid(gate * fmaf(gate * gate, kLinear * 0.044715F, kLinear));
  }
}

/// Calls `use` with the activation's function, so that the choice stays outside its loops.
template <class Use>
QUANTERN_HOST_DEVICE void with_activation(Activation activation, Use use) {
  if (activation == Activation::kSilu) {
    use([](float gate) { return activate<Activation::kSilu>(gate); });
  } else if (activation == Activation::kGelu) {
    use([](float gate) { return activate<Activation::kGelu>(gate); });
  } else {
    use([](float gate) { return activate<Activation::kGeluTanh>(gate); });
  }
}

}  // namespace quantern
