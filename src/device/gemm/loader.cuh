// Copies into shared memory: codes by TMA, and scales by cp.async, which takes any strides.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "device/gemm/ring.cuh"
#include "numerics/divisor.h"
#include "ptx/instructions.cuh"
#include "runtime/tensor_map.h"

namespace quantern {

using CacheHint = cute::TMA::CacheHintSm90;

/// One thread's loads of the box of an operand that starts at `row`. Columns outside the operand
/// arrive as zero. Rows outside it may keep stale bytes, which reach only outputs that are dropped.
class BoxLoader {
 public:
  __device__ BoxLoader(const OperandBoxes& boxes, const OperandMaps& maps, int row, CacheHint hint)
      : map_(row < boxes.edge_row ? &maps.full : &maps.edge),
        hint_(uint64_t(hint)),
        row_(row),
        bytes_(block_bytes(boxes, row)),
        pitch_(boxes.box_rows * kBlock),
        k_offset_(boxes.k_offset),
        folded_(boxes.folded && row < boxes.edge_row) {}

  /// What one K block of the box at `row` brings.
  __device__ static int block_bytes(const OperandBoxes& boxes, int row) {
    return (row < boxes.edge_row ? boxes.box_rows : max(boxes.rows - row, 0)) * kBlock;
  }

  __device__ void prefetch_map() const {
    if (bytes_ > 0) cute::prefetch_tma_descriptor(map_);
  }

  /// Announces and loads `blocks` K blocks, to `offset` in the ring's stage.
  __device__ void load(const Ring& ring, int offset, int first_block, int blocks = 1) const {
    const auto copy = [&](int block, int column, int outer) {
      cute::SM90_TMA_LOAD_3D::copy(map_, ring.full_barrier(), hint_,
                                   shared_at(ring.codes() + offset + block * pitch_), column, row_,
                                   outer);
    };
    ring.expect(blocks * bytes_);
    if (blocks > 1 && folded_) return copy(0, 0, first_block);
    if (bytes_ == 0) return;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) copy(block, column_of(first_block + block), 0);
  }

  /// Loads one block to the same place in both CTAs of a pair, each of which announces it.
  __device__ void multicast(const Ring& ring, int offset, int block) const {
    if (bytes_ == 0) return;
    cute::SM90_TMA_LOAD_MULTICAST_3D::copy(map_, ring.full_barrier(), 0b11, hint_,
                                           shared_at(ring.codes() + offset), column_of(block), row_,
                                           0);
  }

 private:
  __device__ int column_of(int block) const { return block * kBlock - k_offset_; }

  const CUtensorMap* map_;
  uint64_t hint_;
  int row_;
  int bytes_;
  int pitch_;
  int k_offset_;
  bool folded_;
};

/// Has DRAM start on a tile's first weights within a few instructions of the launch. Its loader
/// gets there some 0.6 µs later, after barriers are set up and the tensor map is fetched.
class WeightPrefetch {
 public:
  static constexpr int kWarps = 2;

  /// A thread's loads, which it hands to `finish` when it has nothing else to do.
  struct Loads {
    uint32_t words[2] = {};
  };

  WeightPrefetch(const Rows& weights, int tile_rows, Prefetch prefetch, CacheHint hint)
      : codes_(static_cast<const uint8_t*>(weights.data)),
        row_stride_(weights.strides[0]),
        hint_(hint),
        rows_(weights.count),
        width_(weights.width),
        tile_rows_(tile_rows),
        by_tile_rows_(tile_rows),
        touches_(prefetch.bytes / kTouchBytes),
        by_loads_(prefetch.by_loads) {}

  /// kWarps consecutive warps call this.
  __device__ Loads start(int first_row, int first_block) const {
    Loads loads;
    int touch = threadIdx.x % (kWarps * kWarpSize);
#pragma unroll
    for (uint32_t& word : loads.words) {
      const int lap = by_tile_rows_.divide(touch);
      const unsigned row = first_row + touch - lap * tile_rows_;
      const int column = first_block * kBlock + lap * kTouchBytes;
      if (touch < touches_ && row < rows_ && column < width_) {
        const uint8_t* address = codes_ + row * row_stride_ + column;
        if (by_loads_) {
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
  int tile_rows_;
  Divisor by_tile_rows_;
  int touches_;
  bool by_loads_;
};

/// Weights that are read once should push nothing else out of L2, such as activations, or the
/// parameters and scales of the next launches. Several tiles count as one reader while they keep in
/// step, which a short last one does not.
inline CacheHint weight_cache_hint(int tokens, int tile_tokens) {
  const bool read_once =
      tokens <= tile_tokens || (tokens <= kFewTokens && tokens % tile_tokens == 0);
  return read_once ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
}

/// Starts copying one scale, or zero unless `exists`.
__device__ __forceinline__ void load_scale(const float* source, SharedAddress target,
                                           bool exists = true) {
  cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<float>::copy(*source, *shared_at<float>(target), exists);
}

}  // namespace quantern
