// Copies into shared memory: codes by TMA, and scales by cp.async, which takes any strides.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "device/async_copy.cuh"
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
        bytes_(box_bytes(boxes, row)),
        pitch_(boxes.box_rows * kBlock),
        k_offset_(boxes.k_offset),
        block_bytes_(boxes.block_bytes),
        folded_(boxes.folded && row < boxes.edge_row) {}

  /// What one K block of the box at `row` brings.
  __device__ static int box_bytes(const OperandBoxes& boxes, int row) {
    return (row < boxes.edge_row ? boxes.box_rows : max(boxes.rows - row, 0)) * kBlock;
  }

  __device__ void prefetch_map() const {
    if (bytes_ > 0) cute::prefetch_tma_descriptor(map_);
  }

  /// Announces and loads one part of `blocks` K blocks, to `offset` in the ring's stage.
  __device__ void load(const Ring& ring, int first_block, int blocks, int part = 0,
                       int offset = 0) const {
    const auto copy = [&](int block, int column, int outer) {
      cute::SM90_TMA_LOAD_3D::copy(map_, ring.full_barrier(), hint_,
                                   shared_at(ring.codes() + offset + block * pitch_), column, row_,
                                   outer);
    };
    ring.expect(blocks * bytes_);
    if (blocks > 1 && folded_) return copy(0, 0, first_block);
    if (bytes_ == 0) return;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block)
      copy(block, column_of(first_block + block, part), 0);
  }

  /// Loads one block to the same place in both CTAs of a pair, each of which announces it.
  __device__ void multicast(const Ring& ring, int offset, int block, int part) const {
    if (bytes_ == 0) return;
    cute::SM90_TMA_LOAD_MULTICAST_3D::copy(map_, ring.full_barrier(), 0b11, hint_,
                                           shared_at(ring.codes() + offset), column_of(block, part),
                                           row_, 0);
  }

 private:
  __device__ int column_of(int block, int part) const {
    return block * block_bytes_ + part * kBlock - k_offset_;
  }

  const CUtensorMap* map_;
  uint64_t hint_;
  int row_;
  int bytes_;
  int pitch_;
  int k_offset_;
  int block_bytes_;
  bool folded_;
};

/// Loads the operand that both CTAs of a pair read: each a box of half the rows, to both. A CTA
/// without a pair has a box of all.
class PairLoader {
 public:
  __device__ PairLoader(const OperandBoxes& boxes, const OperandMaps& maps, int row, bool paired,
                        CacheHint hint)
      : paired_(paired),
        first_row_(paired ? blockIdx.x * boxes.box_rows : 0),
        pair_bytes_(BoxLoader::box_bytes(boxes, row) +
                    BoxLoader::box_bytes(boxes, row + boxes.box_rows)),
        box_(boxes, maps, row + first_row_, hint) {}

  __device__ void prefetch_map() const { box_.prefetch_map(); }

  __device__ void load(const Ring& ring, int block, int part = 0) const {
    if (!paired_) return box_.load(ring, block, 1, part);
    ring.expect(pair_bytes_);
    box_.multicast(ring, first_row_ * kBlock, block, part);
  }

 private:
  bool paired_;
  int first_row_;
  int pair_bytes_;
  BoxLoader box_;
};

/// Has DRAM start on a tile's first weights within a few instructions of the launch. Its loader
/// gets there some 0.6 µs later, after barriers are set up and the tensor map is fetched.
class WeightPrefetch {
 public:
  static constexpr int kWarps = 2;
  static constexpr int kTouchBytes = 256;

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
    return for_each_touch(touches_, [&](int touch) -> uint32_t {
      const int lap = by_tile_rows_.divide(touch);
      const unsigned row = first_row + touch - lap * tile_rows_;
      const int column = first_block * kBlock + lap * kTouchBytes;
      if (row >= rows_ || column >= width_) return 0;
      const uint8_t* address = codes_ + row * row_stride_ + column;
      if (by_loads_) return touch_256_bytes(address, uint64_t(hint_));
      prefetch_to_l2(address);
      if (column + kBlock < width_) prefetch_to_l2(address + kBlock);
      return 0;
    });
  }

  /// Shares `touches` among the kWarps warps. `load(touch)` returns any word that it loads.
  template <class Load>
  __device__ static Loads for_each_touch(int touches, Load load) {
    Loads loads;
    int touch = threadIdx.x % (kWarps * kWarpSize);
#pragma unroll
    for (uint32_t& word : loads.words) {
      if (touch < touches) word = load(touch);
      touch += kWarps * kWarpSize;
    }
    return loads;
  }

  __device__ static void finish(Loads loads) { consume(loads.words[0] | loads.words[1]); }

 private:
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

}  // namespace quantern
