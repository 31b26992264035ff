#include <atomic>
#include <mutex>

#include "runtime/cuda_calls.h"
#include "runtime/device.h"

namespace quantern {
namespace {

constexpr int kMaxDevices = 64;

struct DeviceRecord {
  std::mutex querying;
  std::atomic<bool> known;
  DeviceFacts facts;
};

std::array<DeviceRecord, kMaxDevices> records;

/// Never launched: some queries need a kernel to ask about.
__global__ void occupancy_probe() {}

Status query_facts(Device device, DeviceFacts& facts) {
  const auto query = [&](cudaDeviceAttr attribute, int& value) {
    return cuda_status(cudaDeviceGetAttribute(&value, attribute, device.cuda_index),
                       "querying the GPU");
  };
  int major = 0;
  int minor = 0;
  QUANTERN_TRY(query(cudaDevAttrComputeCapabilityMajor, major));
  QUANTERN_TRY(query(cudaDevAttrComputeCapabilityMinor, minor));
  facts.compute_capability = major * 10 + minor;

  QUANTERN_TRY(query(cudaDevAttrMultiProcessorCount, facts.sm_count));
  QUANTERN_TRY(query(cudaDevAttrMaxSharedMemoryPerBlockOptin, facts.shared_bytes_per_cta));
  int memory_kilohertz = 0;
  int bus_bits = 0;
  QUANTERN_TRY(query(cudaDevAttrMemoryClockRate, memory_kilohertz));
  QUANTERN_TRY(query(cudaDevAttrGlobalMemoryBusWidth, bus_bits));
  facts.dram_bytes_per_microsecond = memory_kilohertz / 1000 * 2 * (bus_bits / 8);

  cudaFuncAttributes code{};
  const cudaError_t found = cudaFuncGetAttributes(&code, occupancy_probe);
  if (found != cudaErrorNoKernelImageForDevice && found != cudaErrorInvalidDeviceFunction)
    QUANTERN_TRY(cuda_status(found, "loading Quantern's kernels"));
  QUANTERN_TRY(fit_to_build(device, code.ptxVersion, facts));
  if (facts.portable) return {};

  QUANTERN_TRY(
      cuda_status(cudaFuncSetAttribute(occupancy_probe, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                       facts.shared_bytes_per_cta),
                  "loading Quantern's kernels"));
  for (unsigned size = 1; size <= kMaxClusterSize; ++size) {
    cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension,
                                .val = {.clusterDim = {size, 1, 1}}};
    const cudaLaunchConfig_t config{.gridDim = size,
                                    .blockDim = 1,
                                    .dynamicSmemBytes = size_t(facts.shared_bytes_per_cta),
                                    .attrs = &cluster,
                                    .numAttrs = 1};
    QUANTERN_TRY(cuda_status(
        cudaOccupancyMaxActiveClusters(&facts.resident_clusters[size], occupancy_probe, &config),
        "querying cluster occupancy"));
  }
  return {};
}

}  // namespace

Status select_device(Device device) {
  int current = 0;
  const cudaError_t started = cudaGetDevice(&current);
  if (int version = 0;
      started != cudaSuccess && cudaDriverGetVersion(&version) == cudaSuccess && version > 0)
    QUANTERN_TRY(check_driver(version));
  QUANTERN_TRY(cuda_status(started, "starting CUDA"));
  if (current != device.cuda_index || current >= kMaxDevices) {
    return invalid_argument("the tensors are on cuda:", device.cuda_index,
                            ", expected the current device, cuda:", current,
                            ", below cuda:", kMaxDevices);
  }
  // Encoding a tensor map is a driver call, and fails on a thread that has no context yet.
  static const auto get_context = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  if (get_context == nullptr || get_context(&context) != CUDA_SUCCESS || context == nullptr) {
    QUANTERN_TRY(cuda_status(cudaSetDevice(current), "starting CUDA"));
  }
  DeviceRecord& record = records[current];
  if (record.known.load(std::memory_order_acquire)) return {};
  // A failure is not remembered, since it may pass: loading kernels takes memory.
  const std::lock_guard lock(record.querying);
  if (!record.known) QUANTERN_TRY(query_facts(device, record.facts));
  record.known = true;
  return {};
}

const DeviceFacts& device_facts(Device device) { return records[device.cuda_index].facts; }

}  // namespace quantern
