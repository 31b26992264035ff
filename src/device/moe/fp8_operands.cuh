// FP8 operands for the swapped expert kernel. Every block is promoted, with either kind of scales.
#pragma once

#include "device/moe/swapped.cuh"
#include "device/moe/widened_block.cuh"

namespace quantern {

template <class T, int kMmaColumns>
class Fp8ExpertOperands {
 public:
  using Source = Fp8Source;
  using Params = SwappedParams<Source>;
  using Value = T;
  static constexpr int kColumns = kMmaColumns;
  static constexpr bool kQuantizes = kColumns <= kMaxQuantizedColumns;
  static constexpr int kTokenParts = 1;
  static constexpr int kTokenWarps = 4;
  static constexpr int kWeightArrivals = 1 + kExpertMathWarps;

  __device__ static void prefetch_map(const Source& source) {
    cute::prefetch_tma_descriptor(&source.map);
  }

  /// The first lanes copy a scale for each math warp.
  class WeightLoader {
   public:
    __device__ WeightLoader(const Params& params, const Item& item)
        : params_(params),
          item_(item),
          scales_(scales_of(params, item, {params.tiling, int(lane_index() % kExpertMathWarps)}, 0)
                      .of_blocks()) {}

    __device__ void load(const Ring& ring, int block) const {
      if (cute::elect_one_sync()) {
        params_.source.load(ring, params_.gemm.weights, params_.schedule, item_, block,
                            expert_cache_hint(kColumns));
      }
      if (lane_index() >= kExpertMathWarps) return;
      load_scale(&scales_[block], weight_scales(ring) + 4 * lane_index());
      cutlass::arch::cpasync_barrier_arrive_noinc(ring.full_barrier());
    }

   private:
    const Params& params_;
    const Item& item_;
    Factors<float> scales_;
  };

  __device__ Fp8ExpertOperands(const Params& params, const SwappedRole<kColumns>& role)
      : params_(params), role_(role), ring_(role.share_of(params.layout.weights)) {}

  __device__ void multiply(Fragment<kColumns>& totals, const Item& item, int blocks) {
    float total_scales[2] = {1, 1};
    if (params_.gemm.weights.per_channel()) {
      for (int half = 0; half < 2; ++half) {
        total_scales[half] =
            scales_of(params_, item, role_, fragment_row(half) % kWarpRows).of_total();
      }
    }
    // One kernel has both, so that the down GEMM finds its code in the instruction cache.
    if (params_.tiling.widens) {
      add_blocks<true>(totals, item.tile.count, blocks);
    } else {
      add_blocks<false>(totals, item.tile.count, blocks);
    }
    totals.scale_rows({total_scales[0], total_scales[1]});
  }

 private:
  __device__ static ChannelScales scales_of(const Params& params, const Item& item,
                                            const SwappedRole<kColumns>& role, int row) {
    return {params.gemm.weights, params.schedule, item, role.which_half, role.row + row};
  }

  /// Widening tokens takes time, so kUsed then halves while that holds all `count` of them.
  template <bool kWidens, int kUsed = kColumns>
  __device__ void add_blocks(Fragment<kColumns>& totals, int count, int blocks) {
    if constexpr (kWidens && kUsed > 8) {
      if (count <= kUsed / 2) return add_blocks<kWidens, kUsed / 2>(totals, count, blocks);
    }
    Fragment<kUsed> sums;
#pragma unroll 1
    for (; blocks > 0; --blocks, ring_.advance()) {
      ring_.wait_full();
      ring_.wait_full(kStageBarrierBytes);
      start_products<kWidens>(sums);
      const float row_scale = shared_at<float>(weight_scales(ring_))[role_.warp];
      float2 column_scales[sums.kOctets];
#pragma unroll
      for (int octet = 0; octet < sums.kOctets; ++octet) {
        column_scales[octet] =
            *shared_at<float2>(token_scales(ring_) + 4 * fragment_column(octet, 0));
      }
      if constexpr (!kWidens) finish_block(sums);
      __syncwarp();  // Every lane has read its part of the stage.
      if (lane_index() < 2)
        Barrier::arrive(
            shared_at<uint64_t>(ring_.empty_address() + lane_index() * kStageBarrierBytes));
      promote(totals, 0, sums, {row_scale, row_scale}, [&](int octet, int odd) {
        return odd ? column_scales[octet].y : column_scales[octet].x;
      });
    }
  }

  /// Of the ring's stage. Those of wgmma are still in flight afterwards.
  template <bool kWidens, int kUsed>
  __device__ void start_products(Fragment<kUsed>& sums) const {
    const int token_start = params_.layout.tokens.codes - params_.layout.weights.codes;
    if constexpr (kWidens) {
      const WidenedBlock block(role_.stage_row * kBlock, token_start);
      sums = block.multiply<kUsed>(ring_.codes());
    } else {
      const int weight_start = (role_.stage_row - role_.warp % 4 * kWarpRows) * kBlock;
      const auto stage = SharedOperand::swizzled(ring_.codes());
      start_block<Fp8Code>(sums, {stage.advanced(weight_start), stage.advanced(token_start)}, true);
    }
  }

  __device__ static SharedAddress token_scales(const Ring& weights) {
    return weights.scales() + kStageBarrierBytes;
  }
  __device__ static SharedAddress weight_scales(const Ring& weights) {
    return token_scales(weights) + 4 * kColumns;
  }

  const Params& params_;
  const SwappedRole<kColumns>& role_;
  Ring ring_;
};

}  // namespace quantern
