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

/// One thread loads `blocks` K blocks of a box of rows. What lies outside the operand arrives as
/// zero.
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
                                                uint16_t ranks, CacheHint hint,
                                                SharedAddress target, uint64_t* barrier) {
  cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&operand.map, barrier, ranks, uint64_t(hint),
                                         shared_at(target), block * kBlock - operand.k_offset, row,
                                         0);
}

/// Has DRAM start on a tile's first weights within a few instructions of the launch. Its loader
/// gets there some 0.6 µs later, after barriers are set up and the tensor map is fetched.
class WeightPrefetch {
 public:
  static constexpr int kWarps = 2;

  /// A thread's loads, which it hands to `finish` when it has nothing else to do.
  struct Loads {
    uint32_t words[2] = {};
  };

  WeightPrefetch(const Rows& weights, int tile_rows, int bytes, CacheHint hint)
      : codes_(static_cast<const uint8_t*>(weights.data)),
        row_stride_(weights.strides[0]),
        hint_(hint),
        rows_(weights.count),
        width_(weights.width),
        shift_(std::bit_width(unsigned(bytes / kTouchBytes / tile_rows / 2))),
        touches_(std::min(tile_rows << shift_, bytes / kTouchBytes)) {}

  /// kWarps consecutive warps call this. Loads can be evict-first, but the SM's later loads queue
  /// behind them; plain prefetches are neither.
  template <bool kByLoads = true>
  __device__ Loads start(int first_row, int first_block) const {
    Loads loads;
    int touch = threadIdx.x % (kWarps * kWarpSize);
#pragma unroll
    for (uint32_t& word : loads.words) {
      const unsigned row = first_row + (touch >> shift_);
      const int column = first_block * kBlock + (touch & ((1 << shift_) - 1)) * kTouchBytes;
      if (touch < touches_ && row < rows_ && column < width_) {
        const uint8_t* address = codes_ + row * row_stride_ + column;
        if constexpr (kByLoads) {
          word = touch_256_bytes(address, uint64_t(hint_));
        } else {
          prefetch_to_l2(address);
          if (column + kBlock < width_) prefetch_to_l2(address + kBlock);
        }
      }
      touch += kWarps * kWarpSize;
    }
    return loads;
  }

  __device__ static void finish(Loads loads) { consume(loads.words[0] | loads.words[1]); }

 private:
  static constexpr int kTouchBytes = 256;

  const uint8_t* codes_;
  int64_t row_stride_;
  CacheHint hint_;
  int rows_;
  int width_;
  int shift_;  ///< log2 of the touches in each row.
  int touches_;
};

/// Weights that are read once should push nothing else out of L2, such as activations, or the
/// parameters and scales of the next launches.
inline CacheHint weight_cache_hint(int tokens) {
  return tokens <= kFewTokens ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
}

/// Starts copying one scale, or zero unless `exists`.
__device__ __forceinline__ void load_scale(const float* source, SharedAddress target,
                                           bool exists = true) {
  cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<float>::copy(*source, *shared_at<float>(target), exists);
}

}  // namespace quantern
