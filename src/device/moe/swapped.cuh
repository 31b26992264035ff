// The expert GEMM for few tokens to an expert, and for all with packed weights.
//
// Channels take wgmma's rows, and a tile's pairs its flexible side. Persistent CTAs take items (see
// ItemSchedule), after sorting the pairs for themselves if those are few.
//
// Warps, in order:
//   two math warpgroups  share the channels or K (see SwappedRole); they also store
//   token loaders        gather the tokens, or quantize them
//   two weight loaders   take stages in turn, since one would start only 4 in a microsecond
// Where Overlap allows, the routing and the weights are read ahead of the previous kernel.
// SwappedLayout maps shared memory, and ring.cuh gives the barrier protocol.
//
// `Operands` is all that depends on the format:
//   Source, Value, kColumns, kQuantizes, kTokenParts, kTokenWarps
//   kWeightArrivals  those that fill a stage of weights
//   prefetch_map     may run before any wait
//   WeightLoader     of an item, for a whole warp; has `load(ring, block)`
//   multiply         a math thread's totals of an item, over its next `blocks` stages
#pragma once

#include "device/gemm/window.cuh"
#include "device/moe/fp8_source.cuh"
#include "device/moe/gather.cuh"
#include "device/moe/quantizing_gather.cuh"
#include "device/moe/sort.cuh"
#include "device/moe/swapped_epilogue.cuh"
#include "device/overlap.cuh"
#include "runtime/launch.cuh"

namespace quantern {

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
        schedule(gemm.weights, tiling.half, tiling.ctas),
        gemm(gemm),
        source(source) {}
};

template <class Operands>
class SwappedKernel {
 public:
  using Params = SwappedParams<typename Operands::Source>;
  static constexpr int kFirstLoader = kExpertMathWarps + Operands::kTokenWarps;
  static constexpr int kWarps = kFirstLoader + kExpertLoaderWarps;
  static constexpr int kThreads = kWarps * kWarpSize;

  /// FP8 tiles and narrow ones leave half of the registers to a second CTA: their own, the next
  /// GEMM's, or the quantizer's before it.
  static constexpr int kCtasPerSm =
      Operands::kTokenParts == 1 || Operands::kColumns <= kMaxDoubledColumns ? 2 : 1;
  static constexpr int kRegisters =
      kRegistersPerSm / round_up(kCtasPerSm * kThreads, kWarpgroupSize) / 8 * 8;

  __device__ explicit SwappedKernel(const Params& params)
      : params_(params), gemm_(params.gemm), table_(params.gemm.table) {}

  __device__ void run() {
    const int warp = warp_index();
    const bool sorts = params_.tiling.plan.finds_tiles;
    if (sorts) table_ = shared_table();
    // The first loads wait for the routing, so the warp that sorts it leaves the barriers to
    // others.
    if (warp < kWarps - 1) set_up(warp);

    if (!sorts) {
      await_weights(params_.overlap);
    } else if (gemm_.routing.pairs > kWarpSize) {
      sort_pairs();
    } else if (warp == kWarps - 1) {
      sort_few_pairs();
    }
    __syncthreads();

    if (warp >= kFirstLoader) return load_weights(warp - kFirstLoader);
    if (warp < kExpertMathWarps) return compute(warp);
    load_tokens(warp - kExpertMathWarps);
  }

 private:
  static constexpr int kColumns = Operands::kColumns;
  static constexpr int kTokenThreads = Operands::kTokenWarps * kWarpSize;

  __device__ void set_up(int warp) const {
    if (threadIdx.x == 0) Operands::prefetch_map(params_.source);
    const int readers = kExpertMathWarps >> (params_.tiling.k_groups - 1);
    Ring(params_.layout.weights).initialize(Operands::kWeightArrivals, readers, warp, kWarps - 1);
    Ring(params_.layout.tokens)
        .initialize(Operands::kQuantizes ? kWarpSize : kTokenThreads, readers, kWarps - 2 - warp,
                    kWarps - 1);
  }

  __device__ TileTable shared_table() const {
    const SwappedLayout& layout = params_.layout;
    return {shared_at<int>(shared_address(layout.tile_count)),
            shared_at<ExpertTile>(shared_address(layout.tiles)),
            shared_at<int>(shared_address(layout.order))};
  }

  __device__ void sort_few_pairs() const {
    const int pair = lane_index();
    await_weights(params_.overlap);
    sort_in_warp(pair < gemm_.routing.pairs ? gemm_.routing.expert(pair) : kNoExpert, kColumns,
                 table_);
  }

  __device__ void sort_pairs() const {
    const Routing& routing = gemm_.routing;
    auto* const experts = shared_at<int16_t>(shared_address(params_.layout.pair_experts));
    const PairSort<kThreads> sort(params_.layout.counters, routing.experts);
    await_weights(params_.overlap);
#pragma unroll 1
    for (int pair = threadIdx.x; pair < routing.pairs; pair += kThreads) {
      sort.count(experts[pair] = routing.expert(pair));
    }
    __syncthreads();
    sort.cut(kColumns, table_, 1);
    sort.place_all(experts, routing.pairs, kColumns, table_.order);
  }

  __device__ void load_weights(int loader_index) const {
    const SwappedTiling& tiling = params_.tiling;
    const int blocks = gemm_.weights.blocks();
    Ring ring(params_.layout.weights.strand(loader_index, kExpertLoaderWarps,
                                            tiling.stages / unsigned{kExpertLoaderWarps}));
    LoadWindow window(ring, tiling.window);
    int block = loader_index;
    if (!tiling.shares_sm) release_successor(params_.overlap);
    params_.schedule.for_each(table_, [&](const Item& item) {
      const typename Operands::WeightLoader loader(params_, item);
      const int release_block =
          min(item.left, tiling.release_lead + 1) * blocks - tiling.release_lead;
#pragma unroll 1
      for (; block < blocks; block += kExpertLoaderWarps, ring.advance()) {
        if (block >= release_block) release_successor(params_.overlap);
        window.wait_for_room();
        ring.wait_empty();
        __syncwarp();  // No lane still waits for the phase that this load ends.
        loader.load(ring, block);
      }
      block -= blocks;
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
        const TokenGather<kColumns, Operands::kTokenParts, kTokenThreads> gather(
            gemm_, table_.order, item.tile);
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
    const SwappedRole<kColumns> role(params_.tiling, warp);
    Operands operands(params_, role);
    const SwappedEpilogue<typename Operands::Value, kColumns> epilogue(
        gemm_, table_, params_.schedule, params_.layout, role);
    await_inputs();

    // K groups keep their turns from one item to the next, so they trade an odd last block.
    const int blocks = gemm_.weights.blocks();
    int own_blocks = role.k_groups == 1 ? blocks : (blocks + 1 - role.k_group) >> 1;
    params_.schedule.for_each(table_, [&](const Item& item) {
      Fragment<kColumns> totals{};
      operands.multiply(totals, item, own_blocks);
      if (role.k_groups > 1) own_blocks = blocks - own_blocks;
      epilogue.run(totals, item);
    });
  }

  const Params& params_;
  const ExpertGemm& gemm_;
  TileTable table_;
};

template <class Operands>
__global__ void __maxnreg__(SwappedKernel<Operands>::kRegisters)
    swapped_experts(const __grid_constant__ SwappedParams<typename Operands::Source> params) {
  SwappedKernel<Operands>(params).run();
}

template <class Operands>
Status launch_swapped(const SwappedParams<typename Operands::Source>& params, Device device,
                      CUstream_st* stream) {
  const LaunchShape shape{dim3(1, params.tiling.ctas), SwappedKernel<Operands>::kThreads, 1,
                          params.tiling.shared_bytes};
  return launch_kernel<swapped_experts<Operands>>(params, shape, device, stream);
}

}  // namespace quantern
