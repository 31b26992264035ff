#pragma once

#include <cmath>
#include <iterator>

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

/// The standard normal distribution function, within about 2^-23, in half the instructions of erff.
QUANTERN_HOST_DEVICE float normal_share(float value) {
  // The minimax fit of the tail's log2, weighted by the tail. It falls without end.
  constexpr float kTerms[] = {-1.81435121e-6F, 2.86704708e-5F, -1.42260746e-4F,
                              -2.268518e-4F,   7.16059003e-3F, -5.25499582e-2F,
                              -0.45919472F,    -1.15110624F,   -1};
  float log2_tail = kTerms[0];
  QUANTERN_UNROLL
  for (size_t i = 1; i < std::size(kTerms); ++i)
    log2_tail = fmaf(log2_tail, fabsf(value), kTerms[i]);
#ifdef __CUDA_ARCH__
  const float tail = approximate_exp2(log2_tail);
#else
  const float tail = std::exp2(log2_tail);
#endif
  return value > 0 ? 1 - tail : tail;
}

template <Activation kActivation>
QUANTERN_HOST_DEVICE float activate(float gate) {
  if constexpr (kActivation == Activation::kSilu) {
    return gate * sigmoid(gate);
  } else if constexpr (kActivation == Activation::kGelu) {
    return gate * normal_share(gate);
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
