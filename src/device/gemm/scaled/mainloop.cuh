// The loop over K for operands without scales along it, in the decode and the prefill kernel.
#pragma once

#include "device/gemm/mma.cuh"
#include "gemm/problem.h"

namespace quantern {

template <class Code>
inline constexpr WeightKind kKindOf = sizeof(Code) == 2              ? WeightKind::k16Bit
                                      : std::is_same_v<Code, int8_t> ? WeightKind::kInt8
                                                                     : WeightKind::kFp8;

/// Returns `use.operator()<Code>()` for the weights' dtype.
template <class Use>
Status with_code(DType dtype, Use use) {
  if (dtype == DType::kFloat8E4M3) return use.template operator()<Fp8Code>();
  if (dtype == DType::kInt8) return use.template operator()<int8_t>();
  if (dtype == DType::kFloat16) return use.template operator()<cute::half_t>();
  return use.template operator()<cute::bfloat16_t>();
}

/// FP8 wgmma cuts each product off about 13 bits below its running sum, so the error grows with
/// that sum. After this many blocks, most of it is set aside.
inline constexpr int kBlocksPerPromotion = 16;

/// The upper halves of a fragment's FP32 totals. The lower halves stay behind as wgmma's sums,
/// where they are too small to matter. So nothing is rounded, and the widest tile still fits the
/// registers.
template <int kColumns>
class PromotedTotals {
 public:
  __device__ void take_from(Fragment<kColumns>& sums) {
    add_to(sums);
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 2) {
      pairs_[i / 2] =
          __byte_perm(__float_as_uint(sums.values[i]), __float_as_uint(sums.values[i + 1]), 0x7632);
      sums.values[i] -= at(i);
      sums.values[i + 1] -= at(i + 1);
    }
  }

  __device__ void add_to(Fragment<kColumns>& sums) const {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) sums.values[i] += at(i);
  }

 private:
  __device__ float at(int i) const {
    return __uint_as_float(i % 2 == 0 ? pairs_[i / 2] << 16 : pairs_[i / 2] & 0xFFFF0000);
  }

  uint32_t pairs_[kColumns / 4] = {};
};

/// Adds `blocks` stages to `sums`. A stage is released once the wgmma after its own has started.
template <class Code, int kColumns, class T, class Stages>
__device__ __forceinline__ void add_blocks(Fragment<kColumns, T>& sums, Stages& stages,
                                           int blocks) {
  start_block<Code>(sums, stages.acquire(), false);
  auto held = stages.leave();
#pragma unroll 1
  while (--blocks > 0) {
    start_block<Code>(sums, stages.acquire(), false);
    const auto next = stages.leave();
    cute::warpgroup_wait<1>();
    stages.release(held);
    held = next;
  }
  finish_block(sums);
  stages.release(held);
}

/// Sets `totals`, which are zero, to the bits of the SumOf<Code> over `blocks` stages.
template <class Code, int kColumns, class Stages>
__device__ __forceinline__ void sum_blocks(Fragment<kColumns>& totals, Stages& stages, int blocks) {
  if constexpr (kKindOf<Code> == WeightKind::kFp8) {
    const bool promotes = blocks > kBlocksPerPromotion;
    PromotedTotals<kColumns> promoted;
#pragma unroll 1
    for (;; promoted.take_from(totals)) {
      add_blocks<Code>(totals, stages, min(blocks, kBlocksPerPromotion));
      if ((blocks -= kBlocksPerPromotion) <= 0) break;
    }
    if (promotes) promoted.add_to(totals);
  } else if constexpr (kKindOf<Code> == WeightKind::kInt8) {
    Fragment<kColumns, uint32_t> sums{};
    add_blocks<Code>(sums, stages, blocks);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) totals.values[i] = __uint_as_float(sums.values[i]);
  } else {
    add_blocks<Code>(totals, stages, blocks);
  }
}

}  // namespace quantern
