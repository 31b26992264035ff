// What the prefill kernels share. Their grid is (CTAs in a cluster, clusters).
#pragma once

#include "device/gemm/ring.cuh"
#include "gemm/schedule.h"

namespace quantern {

/// Calls `visit(tile)` for each tile of this cluster.
template <class Visit>
__device__ __forceinline__ void for_each_tile(const PrefillSchedule& schedule, Visit visit) {
  int tile = blockIdx.y;
#pragma unroll 1
  do {
    visit(tile);
    tile += gridDim.y;
  } while (tile < schedule.tiles());
}

/// All threads call this once the rings are set up.
__device__ __forceinline__ void publish_barriers(bool paired) {
  __syncthreads();
  if (paired) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
}

/// A warp's release of a stage that the other CTA of a pair may help to fill: lane r tells CTA r.
class PairRelease {
 public:
  __device__ explicit PairRelease(bool paired)
      : releases_(lane_index() <= int(paired)),
        rank_(pinned(paired ? lane_index() : int(blockIdx.x))) {}

  __device__ void operator()(uint64_t* empty_barrier) const {
    Barrier::arrive(empty_barrier, rank_, releases_);
  }

 private:
  bool releases_;
  int rank_;
};

}  // namespace quantern
