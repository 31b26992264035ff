// A block of FP8 products by mma.sync, on codes that widen to FP16 in registers. Unlike wgmma's,
// these sums keep all of FP32's bits.
#pragma once

#include "device/gemm/fragment.cuh"
#include "device/warp_mma.cuh"
#include "gemm/tiling.h"

namespace quantern {

/// A warp's 16 rows by some tokens, both swizzled as TMA leaves them.
class WidenedBlock {
 public:
  /// The first row and the first token lie this far into a stage, at multiples of kSwizzleBytes.
  __device__ WidenedBlock(int rows, int tokens)
      : rows_(rows + place(lane_index() % kWarpRows, lane_index() / kWarpRows)),
        tokens_(tokens + place(lane_index() % 8, lane_index() / 8 % 2)) {}

  /// A column's sums do not depend on how many there are.
  template <int kColumns>
  __device__ Fragment<kColumns> multiply(SharedAddress stage) const {
    Fragment<kColumns> sums{};
#pragma unroll(kColumns <= 16 ? 4 : 1)  // More would not fit the registers.
    for (int start = 0; start < kBlock; start += 2 * kChunk) {
      uint32_t codes[4];
      load_matrices(codes, (stage + rows_) ^ start);
      uint32_t rows[2][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 pairs = widen_word(codes[i]);
        rows[i / 2][i % 2] = pairs.x;
        rows[i / 2][i % 2 + 2] = pairs.y;
      }
#pragma unroll
      for (int octet = 0; octet < sums.kOctets; ++octet) {
        cute::SM75_U32x2_LDSM_N::copy(
            *shared_at<cute::uint128_t>(((stage + tokens_) ^ start) + octet * 8 * kBlock), codes[0],
            codes[1]);
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          const uint2 pairs = widen_word(codes[step]);
          multiply_add<__half>(&sums.at(octet, 0, 0), rows[step], pairs.x, pairs.y);
        }
      }
    }
    return sums;
  }

 private:
  __device__ static int place(int row, int chunk) {
    return swizzled(row * kBlock + chunk * kChunk, kBlock);
  }

  // What the lane gives to the first ldmatrix of each.
  int rows_;
  int tokens_;
};

}  // namespace quantern
