// Gated activations of vectors. Every fused and unfused path calls this.
#pragma once

#include "device/vector.cuh"
#include "numerics/activation.h"

namespace quantern {

/// The activation is rounded to T before the product.
template <class T, class Activate>
__device__ __forceinline__ Vector<T> gated(const Vector<T>& gate, const Vector<T>& up,
                                           Activate activate) {
  const Floats gates = widen(gate);
  return make_vector<T>([&](int i) { return activate(gates.at[i]); }) * up;
}

template <class T>
__device__ __forceinline__ Vector<T> swiglu(const Vector<T>& gate, const Vector<T>& up) {
  return gated(gate, up, [](float value) { return activate<Activation::kSilu>(value); });
}

}  // namespace quantern
