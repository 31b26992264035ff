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

#ifdef QUANTERN_WITH_HOPPER
inline constexpr bool kBuiltForHopper = true;
#else
inline constexpr bool kBuiltForHopper = false;
#endif

/// What a CTA can have on every supported card.
inline constexpr int kLeastSharedBytes = 99 * 1024;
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
  bool portable = false;     ///< Its GEMMs and MLA take the portable kernels, not Hopper's.
  bool has_clusters = true;  ///< And programmatic dependent launches, which came with them.

  [[nodiscard]] constexpr int largest_cluster() const { return has_clusters ? kMaxClusterSize : 1; }
};

/// Refuses a GPU that this build has no code for, and otherwise chooses its kernels.
/// `code_capability` is that which the code for it was written for, or 0 if there is none.
Status fit_to_build(Device device, int code_capability, DeviceFacts& facts);

/// Refuses a driver that is too old. `cuda_version` is the newest that it runs, such as 13000.
Status check_driver(int cuda_version);

/// Checks that `device` is the current and a supported one, and binds its context to this thread.
Status select_device(Device device);

/// Requires a successful select_device.
const DeviceFacts& device_facts(Device device);

}  // namespace quantern
