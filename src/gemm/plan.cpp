#include "gemm/plan.h"

#include "gemm/head.h"
#include "gemm/planning.h"

namespace quantern {

Choice choose(const PlanRequest& request, const DeviceFacts& device) {
  return request.shape.format.in_registers() ? choose_weight_only(request, device)
                                             : choose_direct(request, device);
}

int slot_bytes(const DeviceFacts& device, int ctas) {
  return (device.shared_bytes_per_cta - 2 * kKilobyte) / ctas - kKilobyte;
}

std::optional<DecodeTiling> with_rings(DecodeTiling tiling, int k_blocks, int bytes) {
  const int steps = tiling.steps(k_blocks);
  const int least_steps = std::min(steps, 2);
  const bool joint = tiling.format.in_registers();
  // Tokens come from L2, so they need a shorter ring than the weights.
  tiling.token_steps = std::clamp(bytes / 7 * 2 / tiling.step_token_bytes(), least_steps, steps);
  tiling.weight_steps = std::min(
      steps, bytes / (tiling.step_weight_bytes() + (joint ? tiling.step_token_bytes() : 0)));
  for (; tiling.weight_steps >= least_steps; --tiling.weight_steps) {
    if (joint) tiling.token_steps = tiling.weight_steps;
    if (DecodeLayout(tiling, k_blocks).bytes <= bytes) return tiling;
  }
  return std::nullopt;
}

GemmPlan plan_gemm(const PlanRequest& request, const DeviceFacts& device) {
  const GemmPlan plan = choose(request, device).plan().value();
  return request.shape.format.in_registers() ? complete_weight_only(plan, request, device)
                                             : complete_direct(plan, request, device);
}

std::optional<PlanRequest> head_of(const GemmPlan& plan, const PlanRequest& request) {
  return std::visit(
      [&](const auto& tiling) -> std::optional<PlanRequest> {
        if constexpr (requires { tiling.first_channel; }) {
          if (tiling.first_channel > 0) return first_channels(request, tiling.first_channel);
        }
        return std::nullopt;
      },
      plan);
}

const GemmPlan& remembered_plan(const PlanRequest& request, Device device,
                                const DeviceFacts& facts) {
  struct Entry {
    PlanRequest request;
    Device device;
    GemmPlan plan;
  };
  thread_local std::array<Entry, 16> entries;
  thread_local size_t oldest = 0;
  for (const Entry& entry : entries) {
    if (entry.request == request && entry.device == device) return entry.plan;
  }
  Entry& entry = entries[oldest++ % entries.size()];
  entry = {request, device, plan_gemm(request, facts)};
  return entry.plan;
}

}  // namespace quantern
