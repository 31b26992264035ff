#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "quantern/build.h"
#include "runtime/checks.h"
#include "runtime/device.h"

namespace quantern {
namespace {

constexpr int kOldestCapability = 80;
constexpr int kHopper = 90;
constexpr int kOldestCuda = 13000;

bool is_forced_portable() {
  const char* const value = std::getenv("QUANTERN_FORCE_PORTABLE");
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace

const char* gpu_architectures() { return QUANTERN_ARCHITECTURES; }

Status fit_to_build(Device device, int code_capability, DeviceFacts& facts) {
  const int capability = facts.compute_capability;
  const auto refuse = [&](const auto&... reason) {
    return failure(StatusCode::kUnsupported, "cuda:", device.cuda_index, " has compute capability ",
                   capability / 10, ".", capability % 10, reason...);
  };
  if (capability < kOldestCapability) return refuse(", expected 8.0 or later, or CPU tensors");
  if (code_capability == 0) {
    return refuse(", but this Quantern has code for ", gpu_architectures(),
                  "; build it again with QUANTERN_ARCHITECTURES=", capability);
  }
  const bool forced = is_forced_portable();
  facts.portable = forced || code_capability != kHopper || capability != kHopper;
  facts.has_clusters = !forced && code_capability >= kHopper;
  if (forced) facts.shared_bytes_per_cta = std::min(facts.shared_bytes_per_cta, kLeastSharedBytes);
  return {};
}

Status check_driver(int cuda_version) {
  if (cuda_version >= kOldestCuda) return {};
  return failure(StatusCode::kUnsupported, "the NVIDIA driver runs CUDA ", cuda_version / 1000, ".",
                 cuda_version % 1000 / 10, ", expected 13.0 or later, which came with driver 580");
}

}  // namespace quantern
