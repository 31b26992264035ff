// mma.sync, which every supported card has: 16 rows by 8 columns, over 32 bytes of K.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "device/convert.cuh"
#include "device/thread.cuh"

namespace quantern {

/// What sums of FP8 products must be multiplied by.
inline constexpr float kFp8SumGrowth = kHasFp8 ? 1 : kFp8Shrinkage * kFp8Shrinkage;

__device__ __forceinline__ void load_matrices(uint32_t (&words)[4], SharedAddress row) {
  cute::SM75_U32x4_LDSM_N::copy(*shared_at<cute::uint128_t>(row), words[0], words[1], words[2],
                                words[3]);
}

/// Register i of `rows` has row i % 2 of the lane's two. `sums` are four values.
template <class Code, class Sum>
__device__ __forceinline__ void multiply_add(Sum* sums, const uint32_t (&rows)[4], uint32_t low,
                                             uint32_t high) {
  if constexpr (std::is_same_v<Code, int8_t>) {
    auto* const bits = reinterpret_cast<uint32_t*>(sums);
    cute::SM80_16x8x32_S32S8S8S32_TN::fma(bits[0], bits[1], bits[2], bits[3], rows[0], rows[1],
                                          rows[2], rows[3], low, high, bits[0], bits[1], bits[2],
                                          bits[3]);
  } else if constexpr (sizeof(Code) == 2) {
    using Mma = std::conditional_t<std::is_same_v<Code, __half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                   cute::SM80_16x8x16_F32BF16BF16F32_TN>;
    Mma::fma(sums[0], sums[1], sums[2], sums[3], rows[0], rows[1], rows[2], rows[3], low, high,
             sums[0], sums[1], sums[2], sums[3]);
  } else if constexpr (kHasFp8) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(low), "r"(high));
  } else {
    // The odd bytes and then the even ones, on both sides.
#pragma unroll
    for (int shift = 0; shift <= 8; shift += 8) {
      const auto wide = [&](uint32_t codes) { return shrunken_odd_codes(codes << shift); };
      multiply_add<__half>(sums, {wide(rows[0]), wide(rows[1]), wide(rows[2]), wide(rows[3])},
                           wide(low), wide(high));
    }
  }
}

}  // namespace quantern
