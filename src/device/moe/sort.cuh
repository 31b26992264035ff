// Sorts pairs by expert.
#pragma once

#include <cub/block/block_scan.cuh>

#include "device/cluster.cuh"
#include "device/thread.cuh"
#include "moe/plan.h"

namespace quantern {

__device__ __forceinline__ uint32_t lanes_before() { return (1U << lane_index()) - 1; }

/// For one warp, with a pair in each lane. Every tile gets `tile_tokens` places in the order.
__device__ __forceinline__ void sort_in_warp(int expert, int tile_tokens, const TileTable& table) {
  const uint32_t same = __match_any_sync(~0U, expert);
  const int rank = __popc(same & lanes_before());
  const int in_tile = rank % tile_tokens;
  const bool leads = expert != kNoExpert && in_tile == 0;
  const uint32_t leaders = __ballot_sync(~0U, leads);
  const uint32_t own_leader = 31 - __clz(leaders & same & (2 * lanes_before() + 1));
  const int tile = __popc(leaders & ((1U << own_leader % kWarpSize) - 1));
  if (expert != kNoExpert) table.order[tile * tile_tokens + in_tile] = lane_index();
  if (leads)
    table.tiles[tile] = {tile * tile_tokens, uint16_t(expert),
                         uint16_t(min(__popc(same) - rank, tile_tokens))};
  if (lane_index() == 0) *table.count = __popc(leaders);
}

/// A counting sort, by all threads of a CTA: `count` every pair, `cut`, and then place pairs. A
/// row's result does not depend on its place.
template <int kThreads>
class PairSort {
 public:
  /// Takes sort_counter_bytes of shared memory from `offset` on, and ends with a barrier.
  __device__ PairSort(int offset, int experts)
      : scratch_(shared_at<typename Scan::TempStorage>(shared_address(offset))),
        counters_(shared_at<Counters>(shared_address(offset + sort_counter_bytes(0)))),
        experts_(experts) {
#pragma unroll 1
    for (int expert = threadIdx.x; expert < experts; expert += kThreads) counters_[expert] = {};
    __syncthreads();
  }

  __device__ void count(int expert) const {
    if (expert != kNoExpert) atomicAdd(&counters_[expert].own, 1);
  }

  /// Gives each expert its places and tiles, after a barrier of all `ctas` of the cluster that have
  /// counted. It ends with a barrier of this one.
  __device__ void cut(int tile_tokens, const TileTable& table, int ctas) const {
    const bool writes_tiles = blockIdx.x == 0;
    const int shift = log2_of(tile_tokens);
    uint64_t carry = 0;  // Tiles in the upper half, and pairs in the lower.
#pragma unroll 1
    for (int expert = threadIdx.x; expert - int(threadIdx.x) < experts_; expert += kThreads) {
      int pairs = 0;
      int earlier = 0;  // Those that other CTAs place before ours.
#pragma unroll
      for (int rank = 0; rank < kMaxClusterSize; ++rank) {
        if (rank >= ctas || expert >= experts_) continue;
        const Counters* counters = ctas == 1 ? counters_ : in_cta(counters_, rank);
        const int counted = counters[expert].own;
        pairs += counted;
        earlier += rank < blockIdx.x ? counted : 0;
      }
      const int tiles = (pairs + tile_tokens - 1) >> shift;
      uint64_t before;
      uint64_t all;
      Scan(*scratch_).ExclusiveSum(uint64_t(tiles) << 32 | pairs, before, all);
      before += carry;
      carry += all;
      if (expert < experts_) counters_[expert].cursor = int(before) + earlier;
#pragma unroll 1
      for (int tile = 0; writes_tiles && tile < tiles; ++tile) {
        table.tiles[(before >> 32) + tile] = {int(before) + (tile << shift), uint16_t(expert),
                                              uint16_t(min(pairs - (tile << shift), tile_tokens))};
      }
      if (writes_tiles && expert == experts_ - 1) *table.count = int(carry >> 32);
      __syncthreads();
    }
  }

  __device__ int next_place(int expert) const { return atomicAdd(&counters_[expert].cursor, 1); }

  /// For a CTA that places all pairs. All such CTAs must agree on which pairs share a tile, so an
  /// expert with several keeps its pairs in order.
  __device__ void place_all(const int16_t* pair_experts, int pairs, int tile_tokens,
                            int* order) const {
    constexpr int kWarps = kThreads / kWarpSize;
    const auto overflows = [&](int expert) { return counters_[expert].own > tile_tokens; };
#pragma unroll 1
    for (int pair = threadIdx.x; pair < pairs; pair += kThreads) {
      const int expert = pair_experts[pair];
      if (expert != kNoExpert && !overflows(expert)) order[next_place(expert)] = pair;
    }
#pragma unroll 1
    for (int first = warp_index(); first < experts_; first += kThreads) {
      const int own = first + lane_index() * kWarps;
      uint32_t lanes = __ballot_sync(~0U, own < experts_ && overflows(own));
#pragma unroll 1
      for (; lanes != 0; lanes &= lanes - 1)
        place_in_order(first + (__ffs(lanes) - 1) * kWarps, pair_experts, pairs, order);
    }
  }

 private:
  using Scan = cub::BlockScan<uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  static_assert(sizeof(typename Scan::TempStorage) <= sort_counter_bytes(0));

  struct alignas(8) Counters {
    int cursor;
    int own;
  };

  /// For a whole warp.
  __device__ void place_in_order(int expert, const int16_t* pair_experts, int pairs,
                                 int* order) const {
    int place = counters_[expert].cursor;
#pragma unroll 2
    for (int first = 0; first < pairs; first += kWarpSize) {
      const int pair = first + lane_index();
      const bool matches = pair < pairs && pair_experts[pair] == expert;
      const uint32_t lanes = __ballot_sync(~0U, matches);
      if (matches) order[place + __popc(lanes & lanes_before())] = pair;
      place += __popc(lanes);
    }
  }

  typename Scan::TempStorage* scratch_;
  Counters* counters_;
  int experts_;
};

}  // namespace quantern
