// What the parts of the decode kernel share. A launch lasts a few microseconds, and a lone warp
// takes several cycles per instruction, so the host works out all that it can.
#pragma once

#include "device/gemm/loader.cuh"
#include "device/gemm/mma.cuh"
#include "gemm/problem.h"
#include "gemm/schedule.h"
#include "quantern/launch.h"

namespace quantern {

/// In the order of first use: each launch misses on every cache line of these once.
struct DecodeParams {
  Overlap overlap;
  DecodeSchedule schedule;
  KSplit k_split;
  int blocks_per_step;
  int math_threads;
  WeightPrefetch prefetch;
  DecodeTiling tiling;
  DecodeLayout layout;
  CacheHint weight_hint;
  OperandBoxes weight_boxes;
  OperandBoxes token_boxes;
  int n_offset;
  bool power_of_two_scales;
  BlockScales weight_scales;
  BlockScales token_scales;
  Divisor by_channels;
  Divisor by_channel_groups;
  Divisor by_splits;
  GemmOutput out;
  Rows x;  ///< Of a kernel that quantizes.
  OperandMaps weight_maps;
  OperandMaps token_maps;
};

/// This CTA's share of the problem. The grid is (splits, tiles).
struct DecodeWork {
  TileOrigin origin;
  int rank;  ///< In the cluster.
  int steps;
  int first_block;
  int blocks;

  __device__ explicit DecodeWork(const DecodeParams& params)
      : origin(params.schedule.origin(blockIdx.y)),
        rank(blockIdx.x),
        steps(params.k_split.count(rank)),
        first_block(params.k_split.first(rank) * params.blocks_per_step),
        blocks(steps * params.blocks_per_step) {}
};

/// A math thread's share of the tile.
struct MathRole {
  /// Where one of the thread's two wgmma rows belongs.
  struct Row {
    int channel;
    int stacked_block;
    bool used;  ///< A tile need not fill wgmma's 64 rows.
  };

  int k_group;
  int first_block;    ///< Of the warpgroup, within a step.
  int first_channel;  ///< Of the warpgroup, within the tile.
  Row rows[2];

  __device__ MathRole(const DecodeParams& params, int warp)
      : k_group(params.by_channel_groups.divide(warp / 4)),
        first_block(k_group * params.tiling.stacked_blocks),
        first_channel((warp / 4 - k_group * params.tiling.channel_groups()) * kMmaRows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_channel + fragment_row(half);
      const int block = params.by_channels.divide(row);
      rows[half] = {row - block * params.tiling.channels, block,
                    block < params.tiling.stacked_blocks};
    }
  }
};

__device__ __forceinline__ void sync_math_threads(const DecodeParams& params) {
  cutlass::arch::NamedBarrier::sync(params.math_threads, 0);
}

}  // namespace quantern
