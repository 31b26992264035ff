// The expert GEMM for FP8 weights and many tokens to an expert, on block FP8's prefill mainloop.
//
// A tile's pairs take wgmma's rows. Persistent CTAs take items (see ItemSchedule).
//
// Warps, in order:
//   two math warpgroups  64 pairs each; the second idles through a tile that has no more
//   a loader warpgroup   gathers tokens and scales, and its first thread loads the weights
// PrefillLayout maps shared memory, and ring.cuh gives the barrier protocol. Where Overlap allows,
// the table is read ahead of the previous kernel.
#pragma once

#include "device/gemm/block_fp8/prefill.cuh"
#include "device/moe/fp8_source.cuh"
#include "device/moe/gather.cuh"
#include "device/moe/prefill_epilogue.cuh"

namespace quantern {

struct ExpertPrefillParams {
  Overlap overlap;
  ItemSchedule schedule;
  ExpertGemm gemm;
  Fp8Source source;
};

template <class T, bool kGated>
class ExpertPrefill {
 public:
  __device__ explicit ExpertPrefill(const ExpertPrefillParams& params)
      : params_(params), gemm_(params.gemm) {}

  __device__ void run() const {
    const int warp = warp_index();
    if (threadIdx.x == 0) cute::prefetch_tma_descriptor(&params_.source.map);
    make_ring().initialize(1 + kWarpgroupSize, kPrefillMathWarps, warp,
                           kPrefillThreads / kWarpSize);
    await_weights(params_.overlap);
    release_successor(params_.overlap);
    __syncthreads();
    if (warp < kPrefillMathWarps) {
      cutlass::arch::warpgroup_reg_alloc<224>();
      compute(warp);
    } else {
      cutlass::arch::warpgroup_reg_dealloc<56>();
      load(warp - kPrefillMathWarps);
    }
  }

 private:
  static constexpr int kTokens = kExpertTile.tokens;
  static constexpr int kWeightBytes = kExpertTile.channels * kBlock;

  __device__ static Ring make_ring() {
    constexpr RingLayout kRing = kExpertLayout.ring;
    return Ring(kRing);
  }

  __device__ void load(int warp) const {
    Ring ring = make_ring();
    params_.schedule.for_each(gemm_.table, [&](const Item& item) {
      const TokenGather<kTokens, 1> gather(gemm_, gemm_.table.order, item.tile);
      const Factors<float> scales =
          ChannelScales(gemm_.weights, params_.schedule, item, lane_index() % 2, 0).of_blocks();
      await_inputs();
#pragma unroll 1
      for (int block = 0; block < gemm_.weights.blocks(); ++block, ring.advance()) {
        ring.wait_empty();
        if (warp == 0 && cute::elect_one_sync()) {
          params_.source.load(ring, gemm_.weights, params_.schedule, item, block,
                              expert_cache_hint(kTokens));
        }
        gather.load(ring.codes() + kWeightBytes, ring.scales(), block);
        if (warp == 1 && lane_index() < 2)
          load_scale(&scales[block], ring.scales() + 4 * (kTokens + lane_index()));
        cutlass::arch::cpasync_barrier_arrive_noinc(ring.full_barrier());
      }
    });
    cute::cp_async_wait<0>();
  }

  __device__ void compute(int warp) const {
    const int first_row = warp / 4 * kMmaRows;
    const BlockFp8Mainloop<kExpertPrefillVariant> mainloop(first_row);
    PrefillStages stages{make_ring(), pinned(kWeightBytes + first_row * kBlock),
                         PairRelease(false)};
    await_inputs();
    params_.schedule.for_each(gemm_.table, [&](const Item& item) {
      if (first_row >= item.tile.count) {
#pragma unroll 1
        for (int block = 0; block < gemm_.weights.blocks(); ++block) {
          stages.ring.wait_full();
          __syncwarp();
          stages.release(stages.leave());
        }
        return;
      }
      const ExpertPrefillEpilogue<T, kGated> epilogue(gemm_, params_.schedule, item, warp);
      Fragment<kExpertTile.channels> totals{};
      mainloop.multiply(totals, stages, gemm_.weights.blocks());
      epilogue.run(totals);
    });
  }

  const ExpertPrefillParams& params_;
  const ExpertGemm& gemm_;
};

template <class T, bool kGated>
__global__ void __maxnreg__(kExpertTile.registers())
    expert_prefill(const __grid_constant__ ExpertPrefillParams params) {
  ExpertPrefill<T, kGated>(params).run();
}

}  // namespace quantern
