// The GEMM for many tokens, where time is arithmetic.
//
// Tokens take wgmma's rows and channels its flexible side, so a thread needs only a few scales per
// block. PrefillTiling says how persistent CTAs share the work.
//
// Warps, in order:
//   two math warpgroups  share the tile (see PrefillTile); one promotes while the other multiplies
//   four loaders         weights, tokens, weight scales, token scales
// Only weights and their scales are read ahead of the previous kernel, and only where Overlap
// allows. PrefillLayout maps shared memory, and ring.cuh gives the barrier protocol.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "device/gemm/block_fp8/prefill_epilogue.cuh"
#include "device/gemm/loader.cuh"
#include "device/gemm/mma.cuh"
#include "device/gemm/persistent.cuh"
#include "device/overlap.cuh"
#include "gemm/schedule.h"

namespace quantern {

inline constexpr int kPrefillThreads = kPrefillMathWarps * kWarpSize + kWarpgroupSize;

/// In the order of first use: each launch misses on every cache line of these once.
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
  BlockScales weight_scales;
  BlockScales token_scales;
  Divisor by_splits;
  GemmOutput out;
  OperandMaps weight_maps;
  OperandMaps token_maps;
  OutputMap output_map;
};

/// The grid is (CTAs in a cluster, clusters).
template <int kVariant>
class PrefillKernel {
 public:
  __device__ explicit PrefillKernel(const PrefillParams& params)
      : params_(params),
        index_in_pair_(params.paired ? blockIdx.x : 0),
        first_block_(params.k_split.first(blockIdx.x - index_in_pair_)),
        blocks_(params.k_split.count(blockIdx.x - index_in_pair_)) {}

  __device__ void run() const {
    if (threadIdx.x == 0) cute::prefetch_tma_descriptor(&params_.weight_maps.full);
    if (threadIdx.x == kWarpSize) cute::prefetch_tma_descriptor(&params_.token_maps.full);
    await_weights(params_.overlap);
    const int warp = warp_index();
    // Setting up a barrier waits for the warp's loads, and so does giving registers away.
    constexpr int kHelpers = kPrefillThreads / kWarpSize - WeightPrefetch::kWarps;
    WeightPrefetch::Loads prefetch;
    if (warp < kHelpers) {
      // A stage is filled by two threads that start TMA, and two whole warps that copy scales.
      const int readers = (params_.paired ? 2 : 1) * kPrefillMathWarps / kKGroups;
      make_ring().initialize(2 + 2 * kWarpSize, readers, warp, kHelpers);
    } else if constexpr (!kTradesRegisters) {
      prefetch = params_.prefetch.start(origin(blockIdx.y).channel, first_block_);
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
      if (loader == 2) load_weight_scales();
      if (loader == 3) load_token_scales();
      WeightPrefetch::finish(prefetch);
    }
  }

 private:
  static constexpr PrefillTile kTile = kPrefillTiles[kVariant];
  static constexpr RingLayout kRing = PrefillLayout(kTile).ring;
  static constexpr int kTokens = kTile.tokens;
  static constexpr int kKGroups = kTile.k_groups();
  static constexpr int kChannels = kTile.channels;
  static constexpr int kColumns = kTile.mma_columns();
  static constexpr int kRun = kTile.scale_run();
  static constexpr int kRuns = kChannels / kRun;
  static constexpr bool kTradesRegisters = kTile.trades_registers();
  static constexpr int kWeightBytes = kChannels * kBlock;

  __device__ static Ring make_ring(int strand = 0, int strands = 1) {
    constexpr RingLayout kCopy = kRing;
    return Ring(kCopy.strand(strand, strands, kCopy.stages / strands));
  }

  __device__ TileOrigin origin(int tile) const {
    return params_.schedule.origin(tile, index_in_pair_);
  }

  /// Calls `load(block)` with an empty stage, for each block of one tile.
  template <class Load>
  __device__ void fill(Ring& ring, Load load) const {
#pragma unroll 1
    for (int block = first_block_; block < first_block_ + blocks_; ++block, ring.advance()) {
      ring.wait_empty();
      load(block);
    }
  }

  __device__ void load_weights() const {
    if (!cute::elect_one_sync()) return;
    Ring ring = make_ring();
    release_successor(params_.overlap);
    for_each_tile(params_.schedule, [&](int tile) {
      const PairLoader box(params_.weight_boxes, params_.weight_maps, origin(tile).channel,
                           params_.paired, params_.weight_hint);
      fill(ring, [&](int block) { box.load(ring, block); });
    });
    if (params_.paired) ring.wait_all_empty();
  }

  __device__ void load_tokens() const {
    if (!cute::elect_one_sync()) return;
    Ring ring = make_ring();
    for_each_tile(params_.schedule, [&](int tile) {
      const BoxLoader box(params_.token_boxes, params_.token_maps, origin(tile).token,
                          CacheHint::EVICT_NORMAL);
      box.prefetch_map();
      await_inputs();
      fill(ring, [&](int block) { box.load(ring, block, 1, 0, kWeightBytes); });
    });
  }

  __device__ void load_weight_scales() const {
    stream_scales<kRuns, false>(params_.weight_scales, 4 * kTokens, [&](TileOrigin tile, int run) {
      return unsigned(params_.n_offset + tile.channel + run * kRun) / kBlock;
    });
  }

  __device__ void load_token_scales() const {
    stream_scales<kTokens, true>(params_.token_scales, 0,
                                 [](TileOrigin tile, int token) { return tile.token + token; });
  }

  /// Copies kCount scales for each block, the i-th from row `row_of(origin, i)` of `scales`.
  template <int kCount, bool kIsInput, class RowOf>
  __device__ void stream_scales(const BlockScales& scales, int stage_offset, RowOf row_of) const {
    constexpr int kPerLane = ceil_div(kCount, kWarpSize);
    const int target = pinned(stage_offset + 4 * lane_index());
    const bool copies = lane_index() < kCount;
    Ring ring = make_ring();
    for_each_tile(params_.schedule, [&](int tile) {
      const float* sources[kPerLane];
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const int row = row_of(origin(tile), i * kWarpSize + lane_index());
        sources[i] = pinned(&scales.values(min(row, scales.rows - 1), first_block_));
      }
      if constexpr (kIsInput) await_inputs();
      fill(ring, [&](int) {
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
          if (copies) load_scale(sources[i], ring.scales() + target + 4 * kWarpSize * i);
          sources[i] += scales.values.column_stride;
        }
        cutlass::arch::cpasync_barrier_arrive_noinc(ring.full_barrier());
      });
    });
    cute::cp_async_wait<0>();
  }

  __device__ void compute(int warp) const {
    const int first_row = kKGroups == 1 ? warp / 4 * kMmaRows : 0;
    const int k_group = kKGroups == 1 ? 0 : warp / 4;
    const int token_start = pinned(kWeightBytes + first_row * kBlock);
    const int token_scale_start = pinned(4 * (first_row + fragment_row(0)));
    const PairRelease release(params_.paired);
    const PrefillEpilogue<kVariant> epilogue(params_.out, params_.output_map, warp);
    if (params_.splits > 1) epilogue.open_inbox();
    Ring ring = make_ring(k_group, kKGroups);
    await_inputs();

    for_each_tile(params_.schedule, [&](int tile) {
      Fragment<kChannels> totals{};
      Fragment<kColumns> sums;
      ring.wait_full();
      int blocks_left = (blocks_ + kKGroups - 1 - k_group) / kKGroups;
#pragma unroll 1
      do {
        const Ring stage = ring;
        const auto weights = SharedOperand::swizzled(stage.codes());
        const auto tokens = weights.advanced(token_start);
        float row_scales[2];
        float run_scales[kRuns];
#pragma unroll
        for (int first = 0; first < kChannels; first += kColumns) {
          const bool last = first + kColumns == kChannels;
          start_block(sums, tokens, weights.advanced(first * kBlock));
          if (first == 0) {
            row_scales[0] = *shared_at<float>(stage.scales() + token_scale_start);
            row_scales[1] = *shared_at<float>(stage.scales() + token_scale_start + 4 * 8);
#pragma unroll
            for (int run = 0; run < kRuns; ++run) {
              run_scales[run] = shared_at<float>(stage.scales())[kTokens + run];
            }
          }
          if (last) {
            // Waiting here, in the shadow of the math, lets the next wgmma follow the promotion at
            // once.
            ring.advance();
            if (blocks_left > 1) ring.wait_full();
          }
          finish_block(sums);
          if (last) {
            __syncwarp();  // Every lane has read its scales.
            release(stage.empty_barrier());
          }
          promote(totals, first, sums, row_scales,
                  [&](int octet, int) { return run_scales[(first + octet * 8) / kRun]; });
        }
      } while (--blocks_left > 0);
      if (epilogue.reduce(totals, params_.splits, params_.by_splits)) {
        epilogue.store(totals, origin(tile));
      }
    });
    drain_outputs();
  }

  const PrefillParams& params_;
  int index_in_pair_;
  int first_block_;
  int blocks_;
};

template <int kVariant>
__global__ void __maxnreg__(kPrefillTiles[kVariant].registers())
    prefill_gemm(const __grid_constant__ PrefillParams params) {
  PrefillKernel<kVariant>(params).run();
}

}  // namespace quantern
