// Chooses a kernel and its tiling. A pure function of the shape and the device, with no CUDA in it.
#pragma once

#include <utility>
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
  /// Neither of these changes the order of any sum, so neither changes a result.
  bool may_quantize = false;
  Overlap overlap;

  friend bool operator==(const PlanRequest&, const PlanRequest&) = default;
};

using GemmPlan = std::variant<DecodeTiling, PrefillTiling, PackedPrefillTiling>;

/// With more, packing the weight for each call is faster than reading it as AWQ stores it.
inline constexpr int kMaxAwqTokens = 512;
/// With more, the decode kernel's grid would be too large.
inline constexpr int kMaxAwqChannels = 1 << 19;

/// There is a plan for every shape.
GemmPlan plan_gemm(const PlanRequest& request, const DeviceFacts& device);

/// Planning takes up to several microseconds, and a model asks for the same few plans all the time.
const GemmPlan& remembered_plan(const PlanRequest& request, Device device,
                                const DeviceFacts& facts);

inline bool quantizes(const GemmPlan& plan) {
  const auto* decode = std::get_if<DecodeTiling>(&plan);
  return decode != nullptr && decode->quantizes;
}

/// The flags of a kernel that prepares the GEMM's tokens, and of the GEMM after it.
inline std::pair<Overlap, Overlap> overlap_with_preparation(const GemmPlan& plan, Overlap call) {
  const auto* prefill = std::get_if<PrefillTiling>(&plan);
  if (prefill == nullptr || prefill->joins_quantizer) return {call.step(0, 2), call.step(1, 2)};
  return {{.early_weights = call.early_weights}, {.early_successor = call.early_successor}};
}

}  // namespace quantern
