// What the parts of the decode kernel share. A launch lasts a few microseconds, and a lone warp
// takes several cycles per instruction, so the host works out all that it can.
#pragma once

#include "device/gemm/loader.cuh"
#include "device/gemm/mma.cuh"
#include "gemm/problem.h"
#include "gemm/schedule.h"
#include "quantern/launch.h"

namespace quantern {

/// What every format has, and extends with its own. In the order of first use: each launch misses
/// on every cache line of these once.
struct DecodeParams {
  Overlap overlap;
  DecodeSchedule schedule;
  KSplit k_split;
  int blocks_per_step;
  int math_threads;
  int row_groups;
  DecodeTiling tiling;
  DecodeLayout layout;
  Divisor by_channels;
  Divisor by_row_groups;
  Divisor by_splits;
  GemmOutput out;

  DecodeParams(const DecodeTiling& tiling, int k_blocks, const GemmOutput& out, Overlap overlap)
      : overlap(overlap),
        schedule(tiling, out.tokens, out.channels),
        k_split(ceil_div(k_blocks, tiling.blocks_per_step()), tiling.splits),
        blocks_per_step(tiling.blocks_per_step()),
        math_threads(tiling.warpgroups() * kWarpgroupSize),
        row_groups(tiling.row_groups()),
        tiling(tiling),
        layout(tiling, k_blocks),
        by_channels(tiling.channels),
        by_row_groups(row_groups),
        by_splits(tiling.splits),
        out(out) {}
};

/// This CTA's share of the problem. The grid is (splits, clusters), whose padding starts over.
struct DecodeWork {
  TileOrigin origin;
  int rank;  ///< In the cluster.
  int steps;
  int first_block;
  int blocks;

  __device__ explicit DecodeWork(const DecodeParams& params)
      : origin(params.schedule.origin(min(blockIdx.y, blockIdx.y - params.schedule.tiles()))),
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
    int stacked_block;  ///< From the warpgroup's first.
    bool used;          ///< A tile need not fill wgmma's 64 rows.
  };

  int k_group;
  int first_row;    ///< Of the warpgroup, counted through all stacked blocks.
  int first_block;  ///< Of the warpgroup, within a step.
  Row rows[2];

  __device__ MathRole(const DecodeParams& params, int warp)
      : k_group(params.by_row_groups.divide(warp / 4)),
        first_row((warp / 4 - k_group * params.row_groups) * kMmaRows) {
    const DecodeTiling& tiling = params.tiling;
    const int first_stacked = params.by_channels.divide(first_row);
    first_block = k_group * tiling.stacked_blocks + first_stacked;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + fragment_row(half);
      const int block = params.by_channels.divide(row);
      rows[half] = {row - block * tiling.channels, block - first_stacked,
                    block < tiling.stacked_blocks};
    }
  }
};

/// The strand of the weight ring that one K group reads.
__device__ __forceinline__ Ring weight_ring(const DecodeParams& params, int k_group) {
  const DecodeTiling& tiling = params.tiling;
  return Ring(params.layout.weights.strand(k_group, tiling.k_groups, tiling.weight_steps));
}

__device__ __forceinline__ void sync_math_threads(const DecodeParams& params) {
  cutlass::arch::NamedBarrier::sync(params.math_threads, 0);
}

}  // namespace quantern
