// The device half of quantern::Overlap, on programmatic dependent launch.
//
// Each thread awaits before it touches global memory. Only the wait proves that the previous kernel
// has finished and that its writes are visible. Before Hopper, kernels do not overlap at all.
#pragma once

#include "quantern/launch.h"

namespace quantern {

/// After this the thread may read and write anything.
__device__ __forceinline__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

/// After this the thread may read weights and their scales, and nothing else.
__device__ __forceinline__ void await_weights(Overlap overlap) {
  if (!overlap.early_weights) await_inputs();
}

/// Lets the next kernel start, once a thread of every CTA has called this. It must follow
/// await_weights, since the successor takes its own start as proof that the weights are final.
__device__ __forceinline__ void release_successor(Overlap overlap) {
#if __CUDA_ARCH__ >= 900
  if (overlap.early_successor) cudaTriggerProgrammaticLaunchCompletion();
#endif
}

}  // namespace quantern
