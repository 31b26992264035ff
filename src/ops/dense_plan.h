#pragma once

#include <optional>
#include <utility>

#include "gemm/backends.h"
#include "portable/backends.h"
#include "runtime/checks.h"

namespace quantern {

/// That of a dense GEMM, for the kernels that its GPU takes.
struct DensePlan {
  struct Head {
    GemmPlan plan;
    int channels = 0;
  };

  GemmPlan hopper;
  std::optional<PortableTiling> portable;
  int64_t workspace_bytes = 0;
  std::optional<Head> head;

  template <class Problem>
  static DensePlan of(const Problem& problem, const PlanRequest& request, Device device) {
    const DeviceFacts& facts = device_facts(device);
    if (!facts.portable) {
      DensePlan plan{remembered_plan(request, device, facts)};
      if (const auto head = head_of(plan.hopper, request))
        plan.head = {remembered_plan(*head, device, facts), head->shape.channels};
      return plan;
    }
    const PortableGemm gemm = as_portable(problem);
    const PortableTiling tiling =
        plan_portable(gemm, TokenTiles::dense(gemm.out.tokens), request.batch_invariant, facts);
    return {{}, tiling, round_up<int64_t>(partial_bytes(gemm, tiling), kBlock)};
  }

  [[nodiscard]] bool quantizes() const {
    return portable ? portable->resident_blocks > 0 : quantern::quantizes(hopper);
  }

  /// The flags of a kernel that prepares the tokens, and of the GEMM after it.
  [[nodiscard]] std::pair<Overlap, Overlap> overlap_with_preparation(Overlap call) const {
    const auto* prefill = std::get_if<PrefillTiling>(head ? &head->plan : &hopper);
    if (prefill == nullptr || prefill->joins_quantizer) return {call.step(0, 2), call.step(1, 2)};
    return {{.early_weights = call.early_weights}, {.early_successor = call.early_successor}};
  }

  template <class Problem>
  Status launch(const Problem& problem, void* workspace, Device device,
                const Launch& launch) const {
    if constexpr (kBuiltForHopper) {
      if (!portable) return launch_on_hopper(problem, device, launch);
    }
    if constexpr (kBuiltWithCuda && requires { as_portable(problem); }) {
      PortableGemm gemm = as_portable(problem);
      gemm.partials = workspace;
      return launch_portable(gemm, *portable, device, launch);
    }
    return {StatusCode::kUnsupported, "no portable kernel reads this weight"};
  }

 private:
  template <class Problem>
  Status launch_on_hopper(const Problem& problem, Device device, Launch launch) const {
    if (head) {
      Problem first = problem;
      first.out.channels = head->channels;
      QUANTERN_TRY(
          launch_plan(first, head->plan, device, {launch.stream, launch.overlap.step(0, 2)}));
      launch.overlap = launch.overlap.step(1, 2);
    }
    return launch_plan(problem, hopper, device, launch);
  }
};

}  // namespace quantern
