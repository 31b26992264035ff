// Packed 4-bit operands for the swapped expert kernel.
#pragma once

#include "device/gemm/weight_only/mainloop.cuh"
#include "device/gemm/weight_only/packed.cuh"
#include "device/gemm/weight_only/stage_tokens.cuh"
#include "device/moe/swapped.cuh"

namespace quantern {

template <class Dequantize, int kMmaColumns>
class PackedExpertOperands {
 public:
  using Source = PackedSource;
  using Params = SwappedParams<Source>;
  using Value = typename Dequantize::Value;
  static constexpr int kColumns = kMmaColumns;
  static constexpr bool kQuantizes = false;
  static constexpr int kTokenParts = 2;
  static constexpr int kTokenWarps = 2;
  static constexpr int kWeightArrivals = 2;

  __device__ static void prefetch_map(const Source& /*source*/) {}

  class WeightLoader {
   public:
    __device__ WeightLoader(const Params& params, const Item& item)
        : halves_{loader(params, item, 0), loader(params, item, 1)},
          half_bytes_(params.schedule.half * params.source.channel_bytes) {}

    __device__ void load(const Ring& ring, int block) const {
      if (!cute::elect_one_sync()) return;
      halves_[0].load(ring, block, 1);
      halves_[1].load(ring, block, 1, half_bytes_);
    }

   private:
    __device__ static Source::Loader loader(const Params& params, const Item& item,
                                            int which_half) {
      const ItemSchedule& schedule = params.schedule;
      return {params.source, schedule.channel_of(item.channel_tile, which_half), schedule.half,
              params.gemm.weights.start(item.tile.expert, schedule.part_of(which_half))};
    }

    Source::Loader halves_[2];
    int half_bytes_;
  };

  /// A warp without rows of its own repeats the first one's work, which is dropped.
  __device__ PackedExpertOperands(const Params& params, const SwappedRole<kColumns>& role)
      : params_(params),
        ring_(role.share_of(params.layout.weights)),
        reader_(params.source, role.row < params.schedule.half ? role.stage_row : 0) {}

  __device__ void multiply(Fragment<kColumns>& totals, const Item& item, int blocks) {
    multiply_columns<kColumns>(totals, item.tile.count, blocks);
  }

 private:
  static constexpr int kColumnStep = 32;

  /// In the narrowest wgmma that holds all `count` tokens, which changes no bit.
  template <int kUsed>
  __device__ void multiply_columns(Fragment<kColumns>& totals, int count, int blocks) {
    if constexpr (kUsed > kColumnStep) {
      if (count <= kUsed - kColumnStep)
        return multiply_columns<kUsed - kColumnStep>(totals, count, blocks);
    }
    StageTokens tokens(params_.layout.tokens.codes - params_.layout.weights.codes, kColumns);
    Fragment<kUsed> used{};
    multiply_blocks<2>(used, Dequantize{}, reader_, ring_, tokens, blocks, 0);
    memcpy(totals.values, used.values, sizeof(used));
  }

  const Params& params_;
  Ring ring_;
  Source::Reader reader_;
};

}  // namespace quantern
