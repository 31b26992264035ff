// Chooses a kernel and its tiling. A pure function of the shape and the device, with no CUDA in it.
#pragma once

#include <optional>
#include <variant>

#include "gemm/decode_tiling.h"
#include "gemm/prefill_tiling.h"
#include "quantern/launch.h"
#include "runtime/device.h"

namespace quantern {

/// No extent is zero.
struct GemmShape {
  int tokens = 0;
  int channels = 0;
  int k_blocks = 0;
  int n_offset = 0;
  OperandFormat format;
  /// For a direct kind: to plan for a call that quantizes its tokens. One that brings codes does so
  /// too, where it would otherwise sum in another order and round differently.
  bool follows_quantizer = true;
  /// The width lets dense rows start inside cache lines, and TMA takes longer over those. Strides
  /// do not count, lest they change the order of a sum.
  bool straddles = false;

  friend bool operator==(const GemmShape&, const GemmShape&) = default;
};

struct PlanRequest {
  GemmShape shape;
  bool batch_invariant = false;
  /// None of these three changes the order of any sum, so none changes a result.
  bool may_quantize = false;
  Overlap overlap;
  bool static_scale = false;
  bool may_have_head = true;

  friend bool operator==(const PlanRequest&, const PlanRequest&) = default;
};

using GemmPlan = std::variant<DecodeTiling, PrefillTiling, PackedPrefillTiling>;

/// There is a plan for every shape.
GemmPlan plan_gemm(const PlanRequest& request, const DeviceFacts& device);

/// A prefill plan may leave its first channels to a launch of their own, which runs before it. The
/// others then fill whole waves of its tiles, while the head takes smaller ones or splits K.
std::optional<PlanRequest> head_of(const GemmPlan& plan, const PlanRequest& request);

/// Planning takes up to several microseconds, and a model asks for the same few plans all the time.
const GemmPlan& remembered_plan(const PlanRequest& request, Device device,
                                const DeviceFacts& facts);

inline bool quantizes(const GemmPlan& plan) {
  const auto* decode = std::get_if<DecodeTiling>(&plan);
  return decode != nullptr && decode->quantizes;
}

}  // namespace quantern
