// The GEMM for many tokens, where time is arithmetic, and wgmma reads weights from shared memory.
//
// Tokens take wgmma's rows and channels its flexible side. PrefillTiling says how persistent CTAs
// share the work.
//
// Warps, in order:
//   two math warpgroups  share the tile (see PrefillTile); one promotes while the other multiplies
//   four loaders         weights, tokens, and two for scales
// Only weights and their scales are read ahead of the previous kernel, and only where Overlap
// allows. PrefillLayout maps shared memory, and ring.cuh gives the barrier protocol.
//
// `Operands` is all that depends on the format. A math thread has one.
//   Work, Sum, kMayBeWide
//   kScaleArrivals  the threads that help to fill each stage
//   initialize      sets up any other barriers
//   load_scales     the work of the two loaders
//   multiply        a tile's sums over the warpgroup's part of K
//   finish          turns whole sums into outputs, but for the bias
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "device/gemm/direct/prefill_epilogue.cuh"
#include "device/gemm/loader.cuh"
#include "device/gemm/mma.cuh"
#include "device/gemm/persistent.cuh"
#include "device/overlap.cuh"
#include "gemm/schedule.h"
#include "runtime/launch.cuh"

namespace quantern {

inline constexpr int kPrefillThreads = kPrefillMathWarps * kWarpSize + kWarpgroupSize;

/// In the order of first use: each launch misses on every cache line of these once.
template <class Scales>
struct PrefillParams {
  Overlap overlap;
  bool paired;
  PrefillSchedule schedule;
  KSplit k_split;
  WeightPrefetch prefetch;
  CacheHint weight_hint;
  OperandBoxes weight_boxes;
  OperandBoxes token_boxes;
  int splits;
  int n_offset;
  Scales scales;
  Divisor by_splits;
  GemmOutput out;
  OperandMaps weight_maps;
  OperandMaps token_maps;
  OutputMap output_map;
};

/// This CTA's share of the problem. The grid is (CTAs in a cluster, clusters).
template <int kTileIndex, WeightKind kKind, class Scales>
struct PrefillWork {
  using Params = PrefillParams<Scales>;
  static constexpr int kVariant = kTileIndex;
  static constexpr PrefillTile kTile = kPrefillTiles[kVariant];
  static constexpr PrefillLayout kLayout{kTile, {kKind}};
  static constexpr int kChannels = kTile.channels;
  static constexpr int kWeightBytes = kChannels * kBlock;

  const Params& params;
  int index_in_pair;
  int first_block;
  int blocks;

  __device__ explicit PrefillWork(const Params& params)
      : params(params),
        index_in_pair(params.paired ? blockIdx.x : 0),
        first_block(params.k_split.first(blockIdx.x - index_in_pair)),
        blocks(params.k_split.count(blockIdx.x - index_in_pair)) {}

  __device__ static Ring make_ring(int strand = 0, int strands = 1) {
    constexpr RingLayout kRing = kLayout.ring;
    return Ring(kRing.strand(strand, strands, kRing.stages / strands));
  }

  __device__ TileOrigin origin(int tile) const {
    return params.schedule.origin(tile, index_in_pair);
  }

  /// Calls `load(block)` with an empty stage, for each block of one tile.
  template <class Load>
  __device__ void fill(Ring& ring, Load load) const {
#pragma unroll 1
    for (int block = first_block; block < first_block + blocks; ++block, ring.advance()) {
      ring.wait_empty();
      load(block);
    }
  }
};

/// A math warp's walk through the ring.
struct PrefillStages {
  Ring ring;
  int token_start;  ///< Of the warpgroup's rows, within a stage.
  PairRelease release;

  __device__ SharedOperands operands(const Ring& stage) const {
    const auto weights = SharedOperand::swizzled(stage.codes());
    return {weights.advanced(token_start), weights};
  }

  __device__ SharedOperands acquire() const {
    ring.wait_full();
    return operands(ring);
  }

  __device__ uint64_t* leave() {
    uint64_t* const held = ring.empty_barrier();
    ring.advance();
    return held;
  }
};

template <class Operands>
class PrefillKernel {
  using Work = typename Operands::Work;

 public:
  __device__ explicit PrefillKernel(const typename Work::Params& params)
      : params_(params), work_(params) {}

  __device__ void run() const {
    if (threadIdx.x == 0) cute::prefetch_tma_descriptor(&params_.weight_maps.full);
    if (threadIdx.x == kWarpSize) cute::prefetch_tma_descriptor(&params_.token_maps.full);
    await_weights(params_.overlap);
    const int warp = warp_index();
    // Setting up a barrier waits for the warp's loads, and so does giving registers away.
    constexpr int kHelpers = kPrefillThreads / kWarpSize - WeightPrefetch::kWarps;
    WeightPrefetch::Loads prefetch;
    if (warp < kHelpers) {
      const int readers = (params_.paired ? 2 : 1) * kPrefillMathWarps / kKGroups;
      work_.make_ring().initialize(2 + Operands::kScaleArrivals, readers, warp, kHelpers);
      Operands::initialize(kHelpers - 1 - warp, kHelpers);
    } else if constexpr (!kTradesRegisters) {
      prefetch = params_.prefetch.start(work_.origin(blockIdx.y).channel, work_.first_block);
    }
    publish_barriers(params_.paired);

    if (warp < kPrefillMathWarps) {
      if constexpr (kTradesRegisters) cutlass::arch::warpgroup_reg_alloc<232>();
      compute(warp);
    } else {
      if constexpr (kTradesRegisters) cutlass::arch::warpgroup_reg_dealloc<40>();
      const int loader = warp - kPrefillMathWarps;
      if (loader == 0) return load_weights();
      if (loader == 1) return load_tokens();
      Operands::load_scales(work_, loader - 2);
      WeightPrefetch::finish(prefetch);
    }
  }

 private:
  static constexpr int kKGroups = Work::kTile.k_groups();
  static constexpr bool kTradesRegisters = Work::kTile.trades_registers();

  __device__ void load_weights() const {
    if (!cute::elect_one_sync()) return;
    Ring ring = work_.make_ring();
    release_successor(params_.overlap);
    for_each_tile(params_.schedule, [&](int tile) {
      const PairLoader box(params_.weight_boxes, params_.weight_maps, work_.origin(tile).channel,
                           params_.paired, params_.weight_hint);
      work_.fill(ring, [&](int block) { box.load(ring, block); });
    });
    if (params_.paired) ring.wait_all_empty();
  }

  __device__ void load_tokens() const {
    if (!cute::elect_one_sync()) return;
    Ring ring = work_.make_ring();
    for_each_tile(params_.schedule, [&](int tile) {
      const BoxLoader box(params_.token_boxes, params_.token_maps, work_.origin(tile).token,
                          CacheHint::EVICT_NORMAL);
      box.prefetch_map();
      await_inputs();
      work_.fill(ring, [&](int block) { box.load(ring, block, 1, 0, Work::kWeightBytes); });
    });
  }

  __device__ void compute(int warp) const {
    const int first_row = kKGroups == 1 ? warp / 4 * kMmaRows : 0;
    const int k_group = kKGroups == 1 ? 0 : warp / 4;
    Operands operands(work_, first_row);
    const PrefillEpilogue<Work::kVariant, typename Operands::Sum> epilogue(
        params_.out, params_.output_map, warp);
    if (params_.splits > 1) epilogue.open_inbox();
    PrefillStages stages{work_.make_ring(k_group, kKGroups),
                         pinned(Work::kWeightBytes + first_row * kBlock),
                         PairRelease(params_.paired)};
    await_inputs();

    for_each_tile(params_.schedule, [&](int tile) {
      Fragment<Work::kChannels> totals{};
      operands.multiply(totals, stages, (work_.blocks + kKGroups - 1 - k_group) / kKGroups, tile);
      if (!epilogue.reduce(totals, params_.splits, params_.by_splits)) return;
      operands.finish(totals);
      epilogue.template store<Operands::kMayBeWide>(totals, work_.origin(tile));
    });
    drain_outputs();
  }

  const typename Work::Params& params_;
  Work work_;
};

template <class Operands>
__global__ void __maxnreg__(Operands::Work::kTile.registers())
    prefill_gemm(const __grid_constant__ typename Operands::Work::Params params) {
  PrefillKernel<Operands>(params).run();
}

template <template <int> class Operands, class Params, size_t... kIndex>
constexpr auto prefill_launchers(std::index_sequence<kIndex...>) {
  return std::array{&launch_kernel<prefill_gemm<Operands<kIndex>>, Params>...};
}

/// `Operands<variant>` is the kernel for each tile.
template <template <int> class Operands, class Scales>
Status launch_direct_prefill(const DirectProblem<Scales>& problem, const PrefillTiling& tiling,
                             Device device, const Launch& launch) {
  static constexpr auto kLaunchers = prefill_launchers<Operands, PrefillParams<Scales>>(
      std::make_index_sequence<kPrefillTiles.size()>{});
  const Rows weights = as_bytes(problem.weights);
  const Rows tokens = as_bytes(problem.tokens);
  const PrefillTile tile = tiling.tile();
  const GemmOutput& out = problem.out;
  const PrefillSchedule schedule(tiling, out.tokens, out.channels, problem.n_offset);
  const CacheHint hint = weight_cache_hint(out.tokens, tile.tokens);
  PrefillParams<Scales> params{
      .overlap = launch.overlap,
      .paired = tiling.paired,
      .schedule = schedule,
      .k_split = {problem.blocks(), tiling.splits},
      .prefetch = {weights, tile.channels, tiling.prefetch, hint},
      .weight_hint = hint,
      .weight_boxes = operand_boxes(weights, tile.channels / (tiling.paired ? 2 : 1),
                                    schedule.lead(), 1, problem.k_offset),
      .token_boxes = operand_boxes(tokens, tile.tokens, 0, 1, problem.k_offset),
      .splits = tiling.splits,
      .n_offset = problem.n_offset,
      .scales = problem.scales,
      .by_splits = Divisor(tiling.splits),
      .out = out};
  QUANTERN_TRY(encode_operand_maps(weights, params.weight_boxes, params.weight_maps));
  QUANTERN_TRY(encode_operand_maps(tokens, params.token_boxes, params.token_maps));
  if (out.takes_tma() && schedule.lead() <= 0) {  // TMA stores take no negative coordinate.
    const int boxes = tile.channels / tile.store_rounds / tile.store_columns();
    QUANTERN_TRY(encode_output_map(out.values, out.tokens, out.channels,
                                   {kWarpRows, tile.store_columns(), boxes}, params.output_map));
  }
  const LaunchShape shape{dim3(tiling.cluster_size(), tiling.clusters), kPrefillThreads,
                          tiling.cluster_size(), PrefillLayout(tile, format_of(problem)).bytes};
  return kLaunchers[tiling.variant](params, shape, device, launch.stream);
}

}  // namespace quantern
