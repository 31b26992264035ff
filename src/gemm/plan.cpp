#include "gemm/plan.h"

#include "gemm/planning.h"

namespace quantern {
namespace {

Choice choose(const PlanRequest& request, const DeviceFacts& device) {
  return request.shape.format.in_registers() ? choose_weight_only(request, device)
                                             : choose_direct(request, device);
}

PlanRequest first_channels(PlanRequest request, int channels) {
  request.shape.channels = channels;
  request.shape.follows_quantizer = request.may_quantize = request.may_have_head = false;
  request.overlap = request.overlap.step(0, 2);
  return request;
}

/// Offers `tiling` for as many channels as fill whole waves, and a head for the rest.
template <class Tiling>
void offer_with_head(Tiling tiling, const PlanRequest& request, const DeviceFacts& device,
                     Choice& choice) {
  // Idle SMs leave their power to the others, so a last wave costs less than the model says.
  constexpr double kHandicap = 1.03;
  constexpr double kBoundaryMicroseconds = 2;
  GemmShape rest = request.shape;
  const int64_t rows = ceil_div(rest.tokens, tiling.tile().tokens);
  const int64_t full_waves =
      rows * ceil_div(rest.channels, tiling.tile().channels) / device.sm_count;
  const int64_t filling = full_waves * device.sm_count / rows * tiling.tile().channels;
  if (filling >= rest.channels) return;
  const int head = round_up(rest.channels - static_cast<int>(filling), kBlock);
  if (head >= rest.channels) return;
  rest.channels -= head;

  const double behind = kBoundaryMicroseconds + estimate_microseconds(tiling, rest, device);
  if (kHandicap * behind >= choice.microseconds()) return;
  tiling.first_channel = head;
  choice.offer(tiling,
               kHandicap * (choose(first_channels(request, head), device).microseconds() + behind));
}

void offer_heads(const PlanRequest& request, const DeviceFacts& device, Choice& choice) {
  const OperandFormat format = request.shape.format;
  if (format.in_registers()) {
    for (int variant = 0; variant < packed_prefill_variants(format.kind); ++variant)
      offer_with_head(PackedPrefillTiling{variant}, request, device, choice);
    return;
  }
  for (int variant = 0; variant < std::ssize(kPrefillTiles); ++variant) {
    if (kPrefillTiles[variant].k_groups() == 1)
      offer_with_head(PrefillTiling{variant}, request, device, choice);
  }
}

}  // namespace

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
  const GemmShape& shape = request.shape;
  Choice choice = choose(request, device);
  // With fewer tokens, time is the weights' bytes, which a partial wave streams as fast.
  if (request.may_have_head && shape.tokens >= kFewTokens && shape.n_offset == 0)
    offer_heads(request, device, choice);
  const GemmPlan& plan = choice.plan().value();
  return shape.format.in_registers() ? complete_weight_only(plan, request, device)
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
