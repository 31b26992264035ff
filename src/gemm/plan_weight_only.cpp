#include "gemm/head.h"
#include "gemm/planning.h"
#include "gemm/schedule.h"

namespace quantern {
namespace {

// ---------------------------------------------------------------------------------------- decode

/// With more tokens the prefill kernel always wins.
constexpr int kMaxDecodeTokens = 1024;
constexpr int kWindowBytes = 48 * kKilobyte;

/// With fewer than three stages, loads and math would take turns.
std::optional<DecodeTiling> with_deep_rings(const DecodeTiling& tiling, int k_blocks, int bytes) {
  const std::optional<DecodeTiling> sized = with_rings(tiling, k_blocks, bytes);
  return sized && sized->weight_steps >= std::min(tiling.steps(k_blocks), 3) ? sized : std::nullopt;
}

/// Offers each way to share a tile's K blocks among wgmma's rows and the warpgroups.
void offer_stackings(DecodeTiling tiling, const PlanRequest& request, const DeviceFacts& device,
                     Choice& choice) {
  const int k_blocks = request.shape.k_blocks;
  const bool stacks = !request.batch_invariant && tiling.format.kind == WeightKind::kPacked;
  const int most_blocks = stacks ? tiling.most_warpgroups() * kMmaRows / tiling.channels : 1;
  const int most_groups = request.batch_invariant ? 1 : 2;
  const int most_columns = std::max(tiling.columns(), kSaturatingColumns);
  for (; tiling.stacked_blocks <= most_blocks; ++tiling.stacked_blocks) {
    if (tiling.columns() > most_columns) return;
    for (tiling.k_groups = 1; tiling.k_groups <= most_groups; ++tiling.k_groups) {
      if (tiling.warpgroups() > tiling.most_warpgroups() ||
          ceil_div(k_blocks, tiling.blocks_per_step()) < tiling.splits) {
        break;
      }
      if (const auto sized = with_deep_rings(tiling, k_blocks, slot_bytes(device, 1))) {
        choice.offer(*sized);
      }
    }
  }
}

void offer_token_tiles(const PlanRequest& request, const DeviceFacts& device, int token_tiles,
                       Choice& choice) {
  const GemmShape& shape = request.shape;
  DecodeTiling tiling{.format = shape.format};
  tiling.tokens = shape.tokens == 1 ? 1 : round_up(ceil_div(shape.tokens, token_tiles), 2);
  if (request.batch_invariant) tiling.least_columns = kLeastInvariantColumns;
  for (const int splits : kSplits) {
    const int columns = device.resident_clusters[splits] / token_tiles;
    if (splits > 1 && (columns == 0 || request.batch_invariant)) continue;
    // The narrowest tile that needs only one wave, or else one that fills two warpgroups.
    tiling.splits = splits;
    tiling.channels =
        round_up(ceil_div(shape.channels, std::max(columns, 1)), shape.format.channel_step());
    if (tiling.channels > tiling.most_warpgroups() * kMmaRows) {
      if (splits > 1) continue;
      tiling.channels = 2 * kMmaRows;
    }
    if (token_tiles * ceil_div(shape.channels, tiling.channels) <= kMaxGridY) {
      offer_stackings(tiling, request, device, choice);
    }
  }
}

/// For each size of wgmma that takes fewer tiles of tokens than the one before it.
void offer_decode_tiles(const PlanRequest& request, const DeviceFacts& device, Choice& choice) {
  constexpr int kLeastColumns = 16;
  const GemmShape& shape = request.shape;
  int offered_tiles = 0;
  for (int columns = request.batch_invariant ? kLeastInvariantColumns : kLeastColumns;
       columns <= shape.format.max_decode_columns(); columns = decode_columns(columns + 1)) {
    const int tiles = ceil_div(shape.tokens, columns);
    if (tiles != offered_tiles) offer_token_tiles(request, device, tiles, choice);
    offered_tiles = tiles;
  }
}

/// Fills in all that changes no result.
DecodeTiling completed(DecodeTiling tiling, const PlanRequest& request, const DeviceFacts& device) {
  const GemmShape& shape = request.shape;
  const int tiles = DecodeSchedule(tiling, shape.tokens, shape.channels).tiles();
  const int resident = device.resident_clusters[tiling.splits];
  const bool chained = request.overlap.early_weights && request.overlap.early_successor;
  const bool shares =
      tiling.fits_twice() &&
      (tiles > resident || (chained && preloads_beside_predecessor(tiling, shape, device)));
  const auto shared =
      shares ? with_deep_rings(tiling, shape.k_blocks, slot_bytes(device, 2)) : std::nullopt;
  tiling = shared.value_or(tiling);
  tiling.shared_bytes = slot_bytes(device, shared ? 2 : 1);
  tiling.clusters = std::max(tiles, resident);
  tiling.repeats = shared.has_value();

  const int step_bytes = tiling.step_weight_bytes();
  tiling.window_steps =
      std::min(std::max((kWindowBytes + step_bytes / 2) / step_bytes, 2), tiling.weight_steps);
  tiling.prefetch.bytes = static_cast<int>(
      std::min(int64_t{step_bytes} * tiling.steps(shape.k_blocks), kPrefetchBytes));
  return tiling;
}

// --------------------------------------------------------------------------------------- prefill

PackedPrefillTiling completed(PackedPrefillTiling tiling, const PlanRequest& request,
                              const DeviceFacts& device) {
  const GemmShape& shape = request.shape;
  const auto tiles = [&] { return PrefillSchedule(tiling, shape.tokens, shape.channels).tiles(); };
  tiling.band = ceil_div(std::min(shape.tokens, kBandTokens), tiling.tile().tokens);
  const int waves = ceil_div(tiles(), device.sm_count);
  // Multicast pays where power is the limit, unless the idle half of a pair costs a wave.
  tiling.paired = waves > 1 && shape.tokens > kFewTokens && device.resident_clusters[2] > 0;
  tiling.paired = tiling.paired && ceil_div(tiles(), device.resident_clusters[2]) == waves;
  tiling.clusters = std::min(tiles(), device.resident_clusters[tiling.cluster_size()]);
  return tiling;
}

}  // namespace

Choice choose_weight_only(const PlanRequest& request, const DeviceFacts& device) {
  const GemmShape& shape = request.shape;
  Choice choice(shape, device);
  if (shape.tokens <= kMaxDecodeTokens) offer_decode_tiles(request, device, choice);
  for (int variant = 0; variant < packed_prefill_variants(shape.format.kind); ++variant) {
    const PackedPrefillTiling tiling{variant};
    choice.offer(tiling);
    offer_with_head(tiling, request, device, choice);
  }
  return choice;
}

GemmPlan complete_weight_only(const GemmPlan& plan, const PlanRequest& request,
                              const DeviceFacts& device) {
  if (const auto* decode = std::get_if<DecodeTiling>(&plan)) {
    return completed(*decode, request, device);
  }
  return completed(std::get<PackedPrefillTiling>(plan), request, device);
}

}  // namespace quantern
