// Runs a GEMM call of the core for torch.
#pragma once

#include <optional>
#include <utility>

#include "options.h"
#include "quantern/gemm.h"

namespace quantern::binding {

/// For vLLM's [K, N] weights: a transposed view costs 2 µs in Python. The core refuses other ranks.
inline void transpose(TensorView& matrix) {
  if (matrix.rank != 2) return;
  std::swap(matrix.shape[0], matrix.shape[1]);
  std::swap(matrix.strides[0], matrix.strides[1]);
}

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

/// Gives the call a new output: `channels` of `dtype` for each row of `input`.
template <class Call>
Tensor run_into_new_tensor(Call& call, const TensorView& input, int64_t channels, DType dtype,
                           int64_t flags) {
  call.out = rows_like(input, channels, dtype);
  Tensor out = allocate(call.out);
  run_with_workspace(call, flags);
  return out;
}

}  // namespace quantern::binding
