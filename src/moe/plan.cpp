#include "moe/plan.h"

#include <algorithm>
#include <span>

#include "gemm/planning.h"

namespace quantern {
namespace {
/// The most pairs of an average expert that a CTA quantizes as fast as their weights arrive.
constexpr double kMaxQuantizedLoad = 6;
/// With more, too many experts would need a second tile of 32.
constexpr double kMaxSwappedLoad = 24;
/// Each token loader of a kernel that quantizes holds a stage.
constexpr int kLeastStages = 4;

/// The weights in flight on an SM. More would only lengthen the queues.
constexpr int kWindowBytes = 56 * kKilobyte;
/// A lone wave leaves SMs idle, so the others ask for more.
constexpr int kWaveWindowBytes = 96 * kKilobyte;
/// But those of the down GEMM must not delay the end of the gated one, beside which they load.
constexpr int kEarlyWindowBytes = 32 * kKilobyte;
/// The weights that stream while a successor finds its items.
constexpr int kReleaseLeadBytes = 96 * kKilobyte;

/// How many of the `limits` it is above.
auto exceeded(std::span<const double> limits, double load) {
  return std::ranges::count_if(limits, [&](double most) { return load > most; });
}

/// The narrowest tile that few experts overflow.
int packed_tile_tokens(const ExpertRequest& request) {
  constexpr std::array kTiles{16, 32, 64, 128};
  constexpr std::array kMaxLoads{10.0, kMaxSwappedLoad, 2 * kMaxSwappedLoad};
  const int tokens = kTiles[exceeded(kMaxLoads, request.load)];
  return request.batch_invariant ? std::max(tokens, kLeastInvariantColumns) : tokens;
}

/// Likewise. Its width changes no result.
int portable_tile_tokens(double load) {
  constexpr std::array kMaxLoads{3.0, 10.0, kMaxSwappedLoad};
  return kVector << exceeded(kMaxLoads, load);
}

int weight_stage_bytes(const ExpertWeights& weights, int half) {
  return 2 * half * (weights.packed() ? format_of(weights.layout).channel_bytes : kBlock);
}

SwappedTiling with_stages(SwappedTiling tiling, const ExpertGemm& gemm, int shared_bytes) {
  tiling.shared_bytes = shared_bytes;
  tiling.stages = shared_bytes / weight_stage_bytes(gemm.weights, tiling.half);
  while (tiling.stages > 0 && SwappedLayout(tiling, gemm).bytes > shared_bytes) --tiling.stages;
  tiling.stages -= tiling.stages % kExpertLoaderWarps;
  return tiling;
}

}  // namespace

ExpertPlan plan_experts(const ExpertRequest& request) {
  // A lone token's pairs share no weights, so each is a tile as it stands.
  if (request.portable) {
    const bool is_lone = request.tokens == 1;
    return {.tile_tokens = is_lone ? kVector : portable_tile_tokens(request.load),
            .quantizes = is_lone && request.may_quantize && !request.packed &&
                         !request.per_channel && request.width <= kMaxResidentWidth,
            .finds_tiles = is_lone};
  }
  ExpertPlan plan;
  if (request.packed) {
    plan.tile_tokens = packed_tile_tokens(request);
  } else if (request.may_quantize && request.load <= kMaxQuantizedLoad &&
             request.pairs <= kMaxLocalPairs) {
    plan.quantizes = true;
    plan.tile_tokens = request.tokens <= 8 ? 8 : kMaxQuantizedColumns;
  } else {
    plan.swapped = request.load <= kMaxSwappedLoad;
    plan.tile_tokens = plan.swapped ? 32 : kPrefillTiles[kExpertPrefillVariant].tokens;
  }
  plan.finds_tiles = plan.swapped && request.pairs <= kMaxLocalPairs;
  return plan;
}

double busy_experts(const Routing& routing, double load) {
  return std::max(
      routing.routed_experts * std::min(load, 1.0) + routing.experts - routing.routed_experts, 1.0);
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
  partial_totals = arena.take((tiling.k_groups - 1) * kMmaRows * columns * 4);
  peaks = arena.take(tiling.plan.quantizes ? 2 * columns * kChunk : 0);
  if (tiling.plan.finds_tiles) {
    const Routing& routing = gemm.routing;
    counters = arena.take(sort_counter_bytes(routing.experts));
    pair_experts = arena.take(2 * routing.pairs);
    // A lone warp gives each tile places of its own.
    order = arena.take(4 * routing.pairs * (routing.pairs <= kWarpSize ? columns : 1));
    tiles = arena.take(8 * TileTable::most_tiles(routing.pairs, routing.experts, columns));
    tile_count = arena.take(4);
  }
  arena.grow_to(mma_reach);
  bytes = arena.size();
}

SwappedTiling plan_swapped(const ExpertPlan& plan, const ExpertGemm& gemm,
                           const ExpertRequest& request, const DeviceFacts& device) {
  const ExpertWeights& weights = gemm.weights;
  SwappedTiling tiling{.plan = plan, .half = kMmaRows, .ctas = device.sm_count};
  tiling.widens = !weights.packed() && !request.batch_invariant && !gemm.ends_layer;
  // Tiles narrow while the experts that are likely to be busy still fit one wave.
  const double busy = busy_experts(gemm.routing, request.load);
  const auto fits_one_wave = [&](const SwappedTiling& candidate) {
    return busy * ceil_div(weights.outputs(), candidate.tile_channels(weights)) <= candidate.ctas;
  };
  for (SwappedTiling narrower = tiling;
       (narrower.half -= kWarpRows) > 0 && fits_one_wave(narrower);)
    tiling = narrower;
  // A block takes a warpgroup equally long however few of its rows are used.
  if (2 * tiling.half <= kMmaRows && plan.tile_tokens <= kMaxKGroupColumns &&
      weights.blocks() > 1 && !request.batch_invariant) {
    tiling.k_groups = 2;
  }

  // A lone wave leaves half of each SM to the next kernel, whose weights then load during our end.
  // After several, CTAs end at different times, and the next kernel's would crowd the first free
  // SMs.
  const bool shares = fits_one_wave(tiling) && plan.tile_tokens <= kMaxSharingColumns;
  // Instead they get a second CTA of their own, which hides each item's start and end.
  const bool doubles = !fits_one_wave(tiling) && plan.tile_tokens <= kMaxDoubledColumns;
  if (shares || doubles) tiling = with_stages(tiling, gemm, slot_bytes(device, 2));
  const bool takes_half = tiling.stages >= kLeastStages;
  if (!takes_half) tiling = with_stages(tiling, gemm, slot_bytes(device, 1));
  const int ctas_per_sm = doubles && takes_half ? 2 : 1;
  tiling.shares_sm = shares && takes_half;
  tiling.ctas *= ctas_per_sm;

  const int stage_bytes = weight_stage_bytes(weights, tiling.half);
  int window_bytes = kWindowBytes / ctas_per_sm;
  if (tiling.shares_sm) window_bytes = weights.gated() ? kWaveWindowBytes : kEarlyWindowBytes;
  tiling.window = std::min(ceil_div(window_bytes, stage_bytes * kExpertLoaderWarps),
                           tiling.stages / kExpertLoaderWarps);
  tiling.release_lead = ceil_div(kReleaseLeadBytes, stage_bytes);
  return tiling;
}

}  // namespace quantern
