// A CTA's cluster. On a card without them, each CTA is its own.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "device/architecture.cuh"

namespace quantern {

__device__ __forceinline__ void sync_cluster() {
  if constexpr (kHasClusters) return cute::cluster_sync();
  __syncthreads();
}

/// These two order no memory. They tell that all CTAs have come this far.
__device__ __forceinline__ void arrive_in_cluster() {
  if constexpr (kHasClusters) cute::cluster_arrive_relaxed();
}
__device__ __forceinline__ void await_cluster() {
  if constexpr (kHasClusters) cute::cluster_wait();
}

/// The same place in the shared memory of another CTA.
template <class T>
__device__ __forceinline__ T* in_cta(T* own, int rank) {
#if __CUDA_ARCH__ >= 900
  return static_cast<T*>(__cluster_map_shared_rank(own, rank));
#else
  return own;
#endif
}

}  // namespace quantern
