// Copies into shared memory: codes by TMA, and scales by cp.async, which takes any strides.
#pragma once

#include <bit>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "device/gemm/ring.cuh"
#include "ptx/instructions.cuh"
#include "runtime/tensor_map.h"

namespace quantern {

using CacheHint = cute::TMA::CacheHintSm90;

/// One thread loads `blocks` K blocks of a box of rows. What lies outside the operand arrives as zero.
__device__ __forceinline__ void load_codes(const OperandMap& operand, int row, int first_block,
                                           int blocks, CacheHint hint, SharedAddress target,
                                           uint64_t* barrier) {
  const auto copy = [&](int block, int column, int outer) {
    cute::SM90_TMA_LOAD_3D::copy(&operand.map, barrier, uint64_t(hint),
                                 shared_at(target + block * operand.box_rows * kBlock), column, row,
                                 outer);
  };
  if (blocks > 1 && operand.folded) return copy(0, 0, first_block);
#pragma unroll 1
  for (int block = 0; block < blocks; ++block) {
    copy(block, (first_block + block) * kBlock - operand.k_offset, 0);
  }
}

/// Loads one block to the same place in each CTA of the cluster that has a bit in `ranks`.
__device__ __forceinline__ void multicast_codes(const OperandMap& operand, int row, int block,
                                                uint16_t ranks, SharedAddress target,
                                                uint64_t* barrier) {
  cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&operand.map, barrier, ranks,
                                         uint64_t(CacheHint::EVICT_NORMAL), shared_at(target),
                                         block * kBlock - operand.k_offset, row, 0);
}

/// Has DRAM start on a tile's first weights within a few instructions of the launch. TMA gets there
/// some 0.6 µs later, after barriers are set up and its tensor map is fetched.
class WeightPrefetch {
 public:
  /// Takes at most `lines` cache lines of a tile, one for each thread.
  WeightPrefetch(const Rows& weights, int tile_rows, int lines)
      : codes_(static_cast<const uint8_t*>(weights.data)),
        row_stride_(weights.strides[0]),
        rows_(weights.count),
        width_(weights.width),
        shift_(std::bit_width(unsigned(lines / tile_rows / 2))),
        threads_(std::min(tile_rows << shift_, lines)) {}

  __device__ void start(int first_row, int first_block) const {
    const unsigned row = first_row + (threadIdx.x >> shift_);
    const int column = (first_block + (threadIdx.x & ((1 << shift_) - 1))) * kBlock;
    if (threadIdx.x < threads_ && row < rows_ && column < width_) {
      prefetch_to_l2(codes_ + row * row_stride_ + column);
    }
  }

 private:
  const uint8_t* codes_;
  int64_t row_stride_;
  int rows_;
  int width_;
  int shift_;  ///< log2 of the lines in each row.
  int threads_;
};

/// Weights that only one tile reads should not push anything else out of L2.
inline CacheHint weight_cache_hint(int tokens, int tile_tokens) {
  return tokens <= tile_tokens ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
}

/// Starts copying one scale, or zero unless `exists`.
__device__ __forceinline__ void load_scale(const float* source, SharedAddress target,
                                           bool exists = true) {
  cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<float>::copy(*source, *shared_at<float>(target), exists);
}

}  // namespace quantern
