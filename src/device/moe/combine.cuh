// The weighted sum of a token's pairs.
#pragma once

#include "device/vector.cuh"
#include "moe/problem.h"

namespace quantern {

/// Writes one vector of the output. `experts_of(experts, first pair, end)` is as in Routing.
template <class T, class ExpertsOf>
__device__ __forceinline__ void combine_vector(const Combination& combination, int slots, int token,
                                               int column, ExpertsOf experts_of) {
  constexpr int kAtOnce = 8;
  Floats sums{};
#pragma unroll 1
  for (int slot = 0; slot < slots; slot += kAtOnce) {
    const int pair = token * slots + slot;
    int experts[kAtOnce];
    experts_of(experts, pair, (token + 1) * slots);
    uint32_t present = 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) present |= uint32_t{experts[i] != kNoExpert} << i;
    present = pinned(present);  // In place of a register for each.
    // Other CTAs of this kernel may have written them, so they bypass L1.
    uint4 values[kAtOnce] = {};
    const uint16_t* source = &combination.pair_values(pair, column);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i, source += combination.pair_values.row_stride) {
      if ((present >> i & 1) != 0) values[i] = __ldcg(reinterpret_cast<const uint4*>(source));
    }
    float weights[kAtOnce];
    load_strided_floats(weights, combination.weights, pinned(token), slot, 1, 1);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if ((present >> i & 1) == 0) continue;
      const Floats terms = widen(reinterpret_bits<Vector<T>>(values[i]));
#pragma unroll
      for (int j = 0; j < kVector; ++j) sums.at[j] = fmaf(weights[i], terms.at[j], sums.at[j]);
    }
  }
  __stwb(reinterpret_cast<uint4*>(&combination.out(token, column)),
         reinterpret_bits<uint4>(make_vector<T>([&](int i) { return sums.at[i]; })));
}

}  // namespace quantern
