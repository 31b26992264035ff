#pragma once

#include <array>
#include <atomic>

#include "runtime/cuda_calls.h"
#include "runtime/device.h"

namespace quantern {

struct LaunchShape {
  dim3 grid;
  dim3 threads;
  int cluster_size = 1;  ///< Along x.
  int shared_bytes = 0;
  /// Kernels that split an SM's memory differently between L1 and shared cannot share that SM. One
  /// that need not leaves the split to the driver, and gets a larger L1.
  bool shares_sm = true;
};

/// From Hopper on, every kernel is a programmatic dependent launch, which hides its set-up behind
/// the end of its predecessor. So each of its threads must go through device/overlap.cuh before it
/// touches memory.
template <auto kKernel, class Params>
Status launch_kernel(const Params& params, const LaunchShape& shape, Device device,
                     cudaStream_t stream) {
  static std::atomic<uint64_t> configured_devices;
  const DeviceFacts& facts = device_facts(device);
  const uint64_t device_bit = uint64_t{1} << device.cuda_index;
  if (shape.shared_bytes > 0 && (configured_devices & device_bit) == 0) {
    QUANTERN_TRY(
        cuda_status(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         facts.shared_bytes_per_cta),
                    "loading a kernel"));
    configured_devices |= device_bit;
  }
  std::array<cudaLaunchAttribute, 3> attributes{};
  unsigned count = 0;
  if (facts.has_clusters) {
    attributes[count++] = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                           .val = {.programmaticStreamSerializationAllowed = 1}};
  }
  if (shape.shares_sm) {
    attributes[count++] = {.id = cudaLaunchAttributePreferredSharedMemoryCarveout,
                           .val = {.sharedMemCarveout = cudaSharedmemCarveoutMaxShared}};
  }
  if (shape.cluster_size > 1) {
    attributes[count++] = {.id = cudaLaunchAttributeClusterDimension,
                           .val = {.clusterDim = {unsigned(shape.cluster_size), 1, 1}}};
  }
  const cudaLaunchConfig_t config{.gridDim = shape.grid,
                                  .blockDim = shape.threads,
                                  .dynamicSmemBytes = size_t(shape.shared_bytes),
                                  .stream = stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  return cuda_status(cudaLaunchKernelEx(&config, kKernel, params), "launching a kernel");
}

}  // namespace quantern
