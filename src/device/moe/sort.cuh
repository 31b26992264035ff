// A counting sort of pairs by expert, by all threads of a CTA.
#pragma once

#include <cub/block/block_scan.cuh>

#include "device/thread.cuh"
#include "moe/plan.h"

namespace quantern {

/// `count` every pair, `cut`, and then place pairs. A row's result does not depend on its place.
template <int kThreads>
class PairSort {
 public:
  /// Takes sort_counter_bytes of shared memory from `offset` on, and ends with a barrier.
  __device__ PairSort(int offset, int experts)
      : scratch_(shared_at<typename Scan::TempStorage>(shared_address(offset))),
        counters_(shared_at<Counters>(shared_address(offset + sort_counter_bytes(0)))),
        experts_(experts) {
    for (int expert = threadIdx.x; expert < experts; expert += kThreads) counters_[expert] = {};
    __syncthreads();
  }

  /// Places are left free for the `earlier` pairs, which other CTAs place.
  __device__ void count(int expert, bool earlier = false) const {
    if (expert != kNoExpert)
      atomicAdd(earlier ? &counters_[expert].cursor : &counters_[expert].own, 1);
  }

  /// Gives each expert its places, and its tiles if it `writes_tiles`. Barriers lie on both sides.
  __device__ void cut(int tile_tokens, const TileTable& table, bool writes_tiles) const {
    const int shift = log2_of(tile_tokens);
    uint64_t carry = 0;  // Tiles in the upper half, and pairs in the lower.
    __syncthreads();
#pragma unroll 1
    for (int expert = threadIdx.x; expert - int(threadIdx.x) < experts_; expert += kThreads) {
      const Counters counted = expert < experts_ ? counters_[expert] : Counters{};
      const int pairs = counted.cursor + counted.own;
      const int tiles = (pairs + tile_tokens - 1) >> shift;
      uint64_t before;
      uint64_t all;
      Scan(*scratch_).ExclusiveSum(uint64_t(tiles) << 32 | pairs, before, all);
      before += carry;
      carry += all;
      if (expert < experts_) counters_[expert].cursor += int(before);
#pragma unroll 1
      for (int tile = 0; writes_tiles && tile < tiles; ++tile) {
        table.tiles[(before >> 32) + tile] = {int(before) + (tile << shift), uint16_t(expert),
                                              uint16_t(min(pairs - (tile << shift), tile_tokens))};
      }
      if (writes_tiles && expert == experts_ - 1) {
        *table.count = max(int(carry >> 32), 1);
        if (carry == 0) table.tiles[0] = {};
      }
      __syncthreads();
    }
  }

  __device__ int next_place(int expert) const { return atomicAdd(&counters_[expert].cursor, 1); }

  /// For a CTA that places all pairs. All such CTAs must agree on which pairs share a tile, so an
  /// expert with several keeps its pairs in order.
  __device__ int place_of(int pair, const int16_t* pair_experts, int tile_tokens) const {
    const int expert = pair_experts[pair];
    if (counters_[expert].own <= tile_tokens) return next_place(expert);
    int place = counters_[expert].cursor;
#pragma unroll 8
    for (int other = 0; other < pair; ++other) place += pair_experts[other] == expert;
    return place;
  }

 private:
  using Scan = cub::BlockScan<uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  static_assert(sizeof(typename Scan::TempStorage) <= sort_counter_bytes(0));

  struct alignas(8) Counters {
    int cursor;
    int own;
  };

  typename Scan::TempStorage* scratch_;
  Counters* counters_;
  int experts_;
};

}  // namespace quantern
