#pragma once

#include <optional>

#include "gemm/backends.h"
#include "portable/backends.h"

namespace quantern {

/// That of a dense GEMM, for the kernels that its GPU takes.
struct DensePlan {
  GemmPlan hopper;
  std::optional<PortableTiling> portable;
  int64_t workspace_bytes = 0;

  template <class Problem>
  static DensePlan of(const Problem& problem, const PlanRequest& request, Device device) {
    const DeviceFacts& facts = device_facts(device);
    if (!facts.portable) return {remembered_plan(request, device, facts)};
    const PortableGemm gemm = as_portable(problem);
    const PortableTiling tiling =
        plan_portable(gemm, TokenTiles::dense(gemm.out.tokens), request.batch_invariant, facts);
    return {{}, tiling, round_up<int64_t>(partial_bytes(gemm, tiling), kBlock)};
  }

  [[nodiscard]] bool quantizes() const {
    return portable ? portable->resident_blocks > 0 : quantern::quantizes(hopper);
  }

  template <class Problem>
  Status launch(const Problem& problem, void* workspace, Device device,
                const Launch& launch) const {
    if constexpr (kBuiltForHopper) {
      if (!portable) return launch_plan(problem, hopper, device, launch);
    }
    if constexpr (kBuiltWithCuda && requires { as_portable(problem); }) {
      PortableGemm gemm = as_portable(problem);
      gemm.partials = workspace;
      return launch_portable(gemm, *portable, device, launch);
    }
    return {StatusCode::kUnsupported, "no portable kernel reads this weight"};
  }
};

}  // namespace quantern
