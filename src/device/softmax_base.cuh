#pragma once

#include <cuda_fp16.h>

#include <type_traits>

namespace quantern {

/// What a softmax subtracts from scores, in units of log2, whose largest is `peak`. FP16 weights
/// reach 2^7 rather than 1, so that fewer small ones are subnormal. For a huge peak the 7 may round
/// to 8, where 8 could round to 16 and overflow.
template <class Weight>
__device__ __forceinline__ float softmax_base(float peak) {
  if constexpr (std::is_same_v<Weight, __half>) return peak - 7;
  return peak;
}

}  // namespace quantern
