// How the math warps of the swapped expert kernel share an item's channels and K blocks.
#pragma once

#include "moe/plan.h"

namespace quantern {

/// The part of one math warp.
template <int kColumns>
struct SwappedRole {
  int warp;
  int k_groups;
  int k_group;
  int which_half;
  int row;  ///< The first of its kWarpRows. Results from past the end of the half are dropped.
  int stage_row;  ///< The same in a stage, where the second half follows the first.

  __device__ SwappedRole(const SwappedTiling& tiling, int warp)
      : warp(warp), k_groups(kColumns <= kMaxKGroupColumns ? tiling.k_groups : 1) {
    const int in_warpgroup = warp % 4 * kWarpRows;
    const bool has_both = k_groups > 1;
    k_group = has_both ? warp / 4 : 0;
    which_half = has_both ? in_warpgroup >= tiling.half : warp / 4;
    stage_row = in_warpgroup + (has_both ? 0 : which_half * tiling.half);
    row = stage_row - which_half * tiling.half;
  }

  /// The stages that it multiplies.
  __device__ RingLayout share_of(const RingLayout& ring) const {
    return ring.strand(k_group, k_groups, ring.stages >> (k_groups - 1));
  }
};

}  // namespace quantern
