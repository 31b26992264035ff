#pragma once

#include <array>

#include "quantern/status.h"
#include "quantern/tensor.h"

namespace quantern {

#ifdef QUANTERN_WITH_CUDA
inline constexpr bool kBuiltWithCuda = true;
#else
inline constexpr bool kBuiltWithCuda = false;
#endif

inline constexpr int kMaxClusterSize = 8;
inline constexpr int kMaxGridY = 65535;

/// What planners know about a GPU.
struct DeviceFacts {
  int compute_capability = 0;  ///< 90 for Hopper.
  int sm_count = 0;
  int shared_bytes_per_cta = 0;        ///< The most that one CTA can have.
  int dram_bytes_per_microsecond = 0;  ///< At the memory's peak rate.
  /// By cluster size, how many clusters run at once with an SM for each CTA. Clusters stay inside a
  /// GPC, so this is often below sm_count / size.
  std::array<int, kMaxClusterSize + 1> resident_clusters{};
};

/// Refuses a GPU that this build has no code for.
Status check_architecture(Device device, const DeviceFacts& facts);

/// Checks that `device` is the current and a supported one, and binds its context to this thread.
Status select_device(Device device);

/// Requires a successful select_device.
const DeviceFacts& device_facts(Device device);

}  // namespace quantern
