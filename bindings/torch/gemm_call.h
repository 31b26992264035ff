// Runs a GEMM call of the core for torch.
#pragma once

#include <optional>

#include "options.h"
#include "quantern/gemm.h"

namespace quantern::binding {

/// The workspace goes back to torch's allocator at once, which reuses it in stream order.
template <class Call>
void run_with_workspace(Call& call, int64_t flags) {
  const Device device = call.out.device;
  const DeviceScope scope(device);
  call.options = {has(flags, kBatchInvariant), launch_of(scope, flags)};
  std::optional<Tensor> owner;
  raise_on_failure(run(call, [&owner, device](int64_t bytes) {
    TensorView scratch = contiguous_view(nullptr, DType::kUInt8, {bytes}, device);
    owner = allocate(scratch);
    return Workspace{scratch.data, bytes};
  }));
}

}  // namespace quantern::binding
