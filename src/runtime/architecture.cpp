#include "quantern/build.h"
#include "runtime/checks.h"
#include "runtime/device.h"

namespace quantern {

bool has_gpu_kernels() { return kBuiltWithCuda; }

Status check_architecture(Device device, const DeviceFacts& facts) {
  if (facts.compute_capability == 90) return {};
  return failure(StatusCode::kUnsupported, "cuda:", device.cuda_index, " has compute capability ",
                 facts.compute_capability / 10, ".", facts.compute_capability % 10,
                 ", but this Quantern has code for 9.0 (Hopper) only");
}

}  // namespace quantern
