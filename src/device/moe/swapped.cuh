// The expert GEMM for few tokens to an expert, and for all with packed weights.
//
// Channels take wgmma's rows, and a tile's pairs its flexible side. Persistent CTAs take items (see
// ItemSchedule), after sorting the pairs for themselves if those are few.
//
// Warps, in order:
//   two math warpgroups  one for each half of the channels; they also store, and may combine
//   a loader warpgroup   gathers the tokens, or quantizes them
//   a loader warp        streams the weights
// Where Overlap allows, the routing and the weights are read ahead of the previous kernel.
// SwappedLayout maps shared memory, and ring.cuh gives the barrier protocol.
//
// `Operands` is all that depends on the format:
//   Source, Value, kColumns, kQuantizes, kTokenParts
//   kWeightArrivals  those that fill a stage of weights
//   prefetch_map     may run before any wait
//   WeightLoader     of an item, for a whole warp; has `load(ring, block)`
//   multiply         a math thread's totals of an item
#pragma once

#include "device/moe/fp8_source.cuh"
#include "device/moe/gather.cuh"
#include "device/moe/quantizing_gather.cuh"
#include "device/moe/sort.cuh"
#include "device/moe/swapped_epilogue.cuh"
#include "device/overlap.cuh"
#include "runtime/launch.cuh"

namespace quantern {

inline constexpr int kSwappedWarps = kExpertMathWarps + 5;
inline constexpr int kSwappedThreads = kSwappedWarps * kWarpSize;

template <class Source>
struct SwappedParams {
  Overlap overlap;
  SwappedTiling tiling;
  SwappedLayout layout;
  ItemSchedule schedule;
  ExpertGemm gemm;
  Source source;

  SwappedParams(const ExpertGemm& gemm, const SwappedTiling& tiling, Overlap overlap,
                const Source& source)
      : overlap(overlap),
        tiling(tiling),
        layout(tiling, gemm),
        schedule(gemm.weights, tiling.half, tiling.plan.combines && !gemm.weights.gated()),
        gemm(gemm),
        source(source) {}
};

template <class Operands>
class SwappedKernel {
 public:
  using Params = SwappedParams<typename Operands::Source>;

  __device__ explicit SwappedKernel(const Params& params)
      : params_(params), gemm_(params.gemm), table_(params.gemm.table) {}

  __device__ void run() {
    const int warp = warp_index();
    if (threadIdx.x == 0) Operands::prefetch_map(params_.source);
    Ring(params_.layout.weights)
        .initialize(Operands::kWeightArrivals, kExpertMathWarps, warp, kSwappedWarps);
    Ring(params_.layout.tokens)
        .initialize(Operands::kQuantizes ? kWarpSize : kWarpgroupSize, kExpertMathWarps,
                    kSwappedWarps - 1 - warp, kSwappedWarps);
    if (params_.tiling.plan.sorts) {
      sort_pairs();
    } else {
      await_weights(params_.overlap);
    }
    __syncthreads();

    if (warp == kSwappedWarps - 1) return load_weights();
    if (warp < kExpertMathWarps) return compute(warp);
    load_tokens(warp - kExpertMathWarps);
  }

 private:
  static constexpr int kColumns = Operands::kColumns;

  __device__ void sort_pairs() {
    const SwappedLayout& layout = params_.layout;
    const Routing& routing = gemm_.routing;
    table_ = {shared_at<int>(shared_address(layout.tile_count)),
              shared_at<ExpertTile>(shared_address(layout.tiles)),
              shared_at<int>(shared_address(layout.order))};
    auto* const experts = shared_at<int16_t>(shared_address(layout.pair_experts));
    const PairSort<kSwappedThreads> sort(layout.counters, routing.experts);
    await_weights(params_.overlap);
#pragma unroll 1
    for (int pair = threadIdx.x; pair < routing.pairs; pair += kSwappedThreads) {
      sort.count(experts[pair] = routing.expert(pair));
    }
    sort.cut(kColumns, table_, true);
#pragma unroll 1
    for (int pair = threadIdx.x; pair < routing.pairs; pair += kSwappedThreads) {
      if (experts[pair] != kNoExpert) table_.order[sort.place_of(pair, experts, kColumns)] = pair;
    }
  }

  __device__ void load_weights() const {
    const SwappedTiling& tiling = params_.tiling;
    const int blocks = gemm_.weights.blocks();
    Ring ring(params_.layout.weights);
    Ring oldest_in_flight = ring;
    int in_flight = 0;
    params_.schedule.for_each(table_, [&](const Item& item) {
      const typename Operands::WeightLoader loader(params_, item);
#pragma unroll 1
      for (int block = 0; block < blocks; ++block, ring.advance()) {
        if (int64_t{item.left} * blocks - block <= tiling.release_lead)
          release_successor(params_.overlap);
        if (in_flight == tiling.window) {
          oldest_in_flight.wait_full();
          oldest_in_flight.advance();
        } else {
          ++in_flight;
        }
        ring.wait_empty();
        __syncwarp();  // No lane still waits for the phase that this load ends.
        loader.load(ring, block);
      }
    });
    release_successor(params_.overlap);
    cute::cp_async_wait<0>();
  }

  __device__ void load_tokens(int warp) const {
    Ring ring(params_.layout.tokens);
    if constexpr (Operands::kQuantizes) {
      QuantizingGather<typename Operands::Value, kColumns> gather(gemm_, table_.order, ring,
                                                                  params_.layout.peaks, warp);
      await_inputs();
      params_.schedule.for_each(table_, [&](const Item& item) { gather.load(item.tile); });
    } else {
      params_.schedule.for_each(table_, [&](const Item& item) {
        const TokenGather<kColumns, Operands::kTokenParts> gather(gemm_, table_.order, item.tile);
        await_inputs();
#pragma unroll 1
        for (int block = 0; block < gemm_.weights.blocks(); ++block, ring.advance()) {
          ring.wait_empty();
          gather.load(ring.codes(), ring.scales(), block);
          cutlass::arch::cpasync_barrier_arrive_noinc(ring.full_barrier());
        }
      });
      cute::cp_async_wait<0>();
    }
  }

  __device__ void compute(int warp) const {
    Operands operands(params_, warp);
    const SwappedEpilogue<typename Operands::Value, kColumns> epilogue(
        gemm_, table_, params_.schedule, params_.layout, warp);
    await_inputs();
    epilogue.clear_arrivals();
    params_.schedule.for_each(table_, [&](const Item& item) {
      Fragment<kColumns> totals{};
      operands.multiply(totals, item);
      epilogue.run(totals, item);
    });
    if (params_.schedule.by_runs) epilogue.combine();
  }

  const Params& params_;
  const ExpertGemm& gemm_;
  TileTable table_;
};

/// Narrow tiles leave registers for a second CTA.
template <class Operands>
__global__ void __maxnreg__(Operands::kColumns <= 32 ? 72 : 128)
    swapped_experts(const __grid_constant__ SwappedParams<typename Operands::Source> params) {
  SwappedKernel<Operands>(params).run();
}

template <class Operands>
Status launch_swapped(const SwappedParams<typename Operands::Source>& params, Device device,
                      CUstream_st* stream) {
  const LaunchShape shape{dim3(1, params.tiling.ctas), kSwappedThreads, 1,
                          params.tiling.shared_bytes};
  return launch_kernel<swapped_experts<Operands>>(params, shape, device, stream);
}

}  // namespace quantern
