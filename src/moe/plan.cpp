#include "moe/plan.h"

#include <cmath>
#include <cstdlib>  //LAB

#include "gemm/planning.h"

namespace quantern {
namespace {
int knob(const char* name, int value) {
  const char* text = getenv(name);
  return text ? atoi(text) : value;
}  // LAB

/// The most pairs of an average expert that a CTA quantizes as fast as their weights arrive.
constexpr double kMaxQuantizedLoad = 6;
/// With more, too many experts would need a second tile of 32.
constexpr double kMaxSwappedLoad = 24;
/// With more, the few CTAs that finish last would take longer to combine than a kernel does.
constexpr int kMaxCombinedPairs = 640;
/// Each loader warp of a kernel that quantizes holds a stage.
constexpr int kLeastStages = 4;

int weight_stage_bytes(const ExpertWeights& weights, int half) {
  return 2 * half * (weights.packed() ? format_of(weights.layout).channel_bytes : kBlock);
}

}  // namespace

ExpertPlan plan_experts(const ExpertRequest& request) {
  ExpertPlan plan;
  if (request.packed) {
    // Narrow tiles scale sums rather than weights, which rounds differently.
    plan.tile_tokens = request.load > 48                              ? 128
                       : request.load > 10 || request.batch_invariant ? 64
                                                                      : 16;
  } else if (request.may_quantize && request.load <= knob("QL", kMaxQuantizedLoad) &&
             request.pairs <= kMaxLocalPairs) {
    plan.quantizes = true;
    plan.tile_tokens = request.tokens <= 8 ? 8 : kMaxQuantizedColumns;
  } else {
    plan.swapped = request.load <= knob("SL", kMaxSwappedLoad);
    plan.tile_tokens = plan.swapped ? 32 : kPrefillTiles[kExpertPrefillVariant].tokens;
  }
  plan.sorts = plan.swapped && request.pairs <= kMaxLocalPairs;
  plan.combines = plan.sorts && request.pairs <= knob("CP", kMaxCombinedPairs) &&
                  request.combined_channels > 0 &&
                  request.combined_channels <= kMaxCombinedTiles * 2 * kMmaRows;
  return plan;
}

SwappedLayout::SwappedLayout(const SwappedTiling& tiling, const ExpertGemm& gemm) {
  const int columns = tiling.plan.tile_tokens;
  const bool packed = gemm.weights.packed();
  const int weight_bytes = round_up(weight_stage_bytes(gemm.weights, tiling.half), kSwizzleBytes);
  SharedArena arena;
  weights.stages = tiling.stages;
  weights.code_bytes = weight_bytes + (packed ? 2 : 1) * columns * kBlock;
  weights.codes = arena.take_swizzled(weights.stages * weights.code_bytes);
  // wgmma reads 64 rows of a narrower half too. The results of the others are dropped.
  const int mma_reach = arena.size() + (kMmaRows - tiling.half) * kBlock;
  weights.control_bytes = 2 * kStageBarrierBytes + (packed ? 0 : 4 * (columns + kExpertMathWarps));
  weights.controls = arena.take(weights.stages * weights.control_bytes);
  tokens = weights;
  tokens.codes += weight_bytes;
  tokens.controls += kStageBarrierBytes;
  staging = arena.take(columns * kStagingPitch);
  peaks = arena.take(tiling.plan.quantizes ? 2 * columns * 16 : 0);
  if (tiling.plan.sorts) {
    const Routing& routing = gemm.routing;
    counters = arena.take(sort_counter_bytes(routing.experts));
    pair_experts = arena.take(2 * routing.pairs);
    order = arena.take(4 * routing.pairs);
    tiles = arena.take(8 * TileTable::most_tiles(routing.pairs, routing.experts, columns));
    tile_count = arena.take(4);
  }
  arena.grow_to(mma_reach);
  bytes = arena.size();
}

SwappedTiling plan_swapped(const ExpertPlan& plan, const ExpertGemm& gemm, double load,
                           const DeviceFacts& device) {
  const ExpertWeights& weights = gemm.weights;
  SwappedTiling tiling{.plan = plan, .half = kMmaRows, .ctas = device.sm_count};
  // Tiles narrow while the experts that are likely to be busy still fit one wave.
  const Routing& routing = gemm.routing;
  const double busy = std::max(
      routing.routed_experts * std::min(load, 1.0) + routing.experts - routing.routed_experts, 1.0);
  for (SwappedTiling narrower = tiling; (narrower.half -= kWarpRows) > 0; tiling = narrower) {
    if (busy * ceil_div(weights.outputs(), narrower.tile_channels(weights)) > tiling.ctas) break;
  }
  tiling.half = knob(weights.gated() ? "H1" : "H2", tiling.half);
  tiling.ctas *= knob("CT", 1);

  // Narrow tiles leave half of the SM to the next kernel, whose weights then load during our end.
  for (const int ctas_per_sm : {plan.tile_tokens <= 32 ? knob("SH", 2) : 1, 1}) {
    tiling.shared_bytes = slot_bytes(device, ctas_per_sm);
    tiling.stages = tiling.shared_bytes / weight_stage_bytes(weights, tiling.half);
    while (SwappedLayout(tiling, gemm).bytes > tiling.shared_bytes) --tiling.stages;
    if (tiling.stages >= kLeastStages) break;
  }
  const int stage_bytes = weight_stage_bytes(weights, tiling.half);
  tiling.window = std::min(
      ceil_div(knob(weights.gated() ? "W1" : "W2", 64) * kKilobyte, stage_bytes), tiling.stages);
  tiling.release_lead = ceil_div(knob(weights.gated() ? "L1" : "L2", 48) * kKilobyte, stage_bytes);
  return tiling;
}

}  // namespace quantern
