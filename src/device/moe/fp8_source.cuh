// FP8 experts on their way into shared memory.
#pragma once

#include "device/gemm/loader.cuh"
#include "device/moe/items.cuh"
#include "runtime/checks.h"

namespace quantern {

/// Stands in for the block scales of a weight whose channel scales apply at the end.
static __device__ const float kUnitScale = 1;

/// The experts of narrow tiles mostly have just one.
constexpr CacheHint expert_cache_hint(int tile_tokens) {
  return tile_tokens <= kMmaRows ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
}

struct Fp8Source {
  CUtensorMap map;

  Status encode(const ExpertWeights& weights, int half) {
    return encode_map(weights.codes, 1,
                      {{weights.width, kBlock},
                       {weights.channels, 2 * half / weights.parts, weights.row_stride},
                       {weights.parts, weights.parts, weights.part_stride},
                       {weights.experts, 1, weights.expert_stride}},
                      map);
  }

  /// Announces and loads both halves of one block. What lies outside the weight arrives as zeros.
  __device__ void load(const Ring& ring, const ExpertWeights& weights, const ItemSchedule& schedule,
                       const Item& item, int block, CacheHint hint) const {
    ring.expect(2 * schedule.half * kBlock);
    cute::SM90_TMA_LOAD_4D::copy(&map, ring.full_barrier(), uint64_t(hint), shared_at(ring.codes()),
                                 block * kBlock - weights.k_offset,
                                 schedule.channel_of(item.channel_tile, 0) - weights.n_offset, 0,
                                 item.tile.expert);
  }
};

/// The scales of one channel of an item: `row` of `which_half`.
class ChannelScales {
 public:
  __device__ ChannelScales(const ExpertWeights& weights, const ItemSchedule& schedule,
                           const Item& item, int which_half, int row)
      : weights_(weights),
        scales_(weights.scales_of(item.tile.expert, schedule.part_of(which_half))),
        channel_(
            min(schedule.channel_of(item.channel_tile, which_half) + row, weights.outputs() - 1)) {}

  __device__ Factors<float> of_blocks() const {
    if (weights_.per_channel()) return {&kUnitScale};
    return {&scales_(channel_ / kBlock, 0), scales_.column_stride};
  }

  __device__ const float& of_total() const { return scales_(channel_, 0); }

 private:
  const ExpertWeights& weights_;
  Matrix<const float> scales_;
  int channel_;
};

}  // namespace quantern
