// Chooses a kernel and its tiling. A pure function of the shape and the device, with no CUDA in it.
#pragma once

#include <variant>

#include "gemm/tiling.h"
#include "quantern/launch.h"
#include "runtime/device.h"

namespace quantern {

/// No extent is zero.
struct GemmShape {
  int tokens = 0;
  int channels = 0;
  int k_blocks = 0;
  int n_offset = 0;

  friend bool operator==(const GemmShape&, const GemmShape&) = default;
};

struct PlanRequest {
  GemmShape shape;
  bool batch_invariant = false;
  /// Neither of these changes the order of any sum, so neither changes a result.
  bool may_quantize = false;
  Overlap overlap;

  friend bool operator==(const PlanRequest&, const PlanRequest&) = default;
};

using GemmPlan = std::variant<DecodeTiling, PrefillTiling>;

/// There is a plan for every shape.
GemmPlan plan_gemm(const PlanRequest& request, const DeviceFacts& device);

inline bool quantizes(const GemmPlan& plan) {
  const auto* decode = std::get_if<DecodeTiling>(&plan);
  return decode != nullptr && decode->quantizes;
}

inline bool joins_quantizer(const GemmPlan& plan) {
  const auto* prefill = std::get_if<PrefillTiling>(&plan);
  return prefill == nullptr || prefill->joins_quantizer;
}

}  // namespace quantern
