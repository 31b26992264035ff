// The GEMM kernels for compute capability 8.0 and later, which stand in for Hopper's.
#pragma once

#include "portable/plan.h"
#include "quantern/launch.h"

namespace quantern {

Status launch_direct(const PortableGemm& gemm, const PortableTiling& tiling, Device device,
                     const Launch& launch);
Status launch_packed(const PortableGemm& gemm, const PortableTiling& tiling, Device device,
                     const Launch& launch);

Status launch_sum(const PortableGemm& gemm, int splits, Device device, const Launch& launch);

inline Status launch_portable(const PortableGemm& gemm, const PortableTiling& tiling, Device device,
                              const Launch& launch) {
  const int kernels = tiling.splits > 1 ? 2 : 1;
  Status status = (gemm.weights.packed() ? launch_packed : launch_direct)(
      gemm, tiling, device, {launch.stream, launch.overlap.step(0, kernels)});
  if (!status.ok() || kernels == 1) return status;
  return launch_sum(gemm, tiling.splits, device, {launch.stream, launch.overlap.step(1, kernels)});
}

}  // namespace quantern
