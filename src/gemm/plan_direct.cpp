#include <bit>
#include <optional>

#include "gemm/head.h"
#include "gemm/planning.h"
#include "gemm/schedule.h"

namespace quantern {
namespace {

constexpr int kMaxDecodeColumns = OperandFormat{}.max_decode_columns();
/// What three quantizer CTAs take, which is how many fit on an SM beside one of ours.
constexpr int64_t kQuantizerGroupsBeside = 48;
/// The rows of a stage that blocks share in turn, and how many may.
constexpr int kSerialChannels = 128;
constexpr int kMostSerialBlocks = 4;

// ---------------------------------------------------------------------------------------- decode

/// The same sums in a kernel that quantizes its tokens, if it has room for their codes.
std::optional<DecodeTiling> quantizing(DecodeTiling tiling, const GemmShape& shape,
                                       const DeviceFacts& device) {
  if (!shape.follows_quantizer || tiling.tokens > kMaxQuantizedTokens ||
      !can_quantize(shape.format, tiling.columns())) {
    return std::nullopt;
  }
  tiling.quantizes = true;
  return with_rings(tiling, shape.k_blocks, slot_bytes(device, 1));
}

void offer_decode_tile(const PlanRequest& request, const DeviceFacts& device, int channels,
                       int splits, Choice& choice) {
  const GemmShape& shape = request.shape;
  DecodeTiling tiling{.format = shape.format,
                      .channels = channels,
                      .tokens = static_cast<int>(std::bit_ceil<unsigned>(shape.tokens)),
                      .splits = splits};
  if (!request.batch_invariant) {
    const int columns = tiling.tokens < 8 ? 8 : kMaxDecodeColumns;
    tiling.stacked_blocks =
        std::clamp(static_cast<int>(std::bit_floor<unsigned>(kMmaRows / channels)), 1,
                   columns / tiling.tokens);
    tiling.k_groups = 2 * tiling.row_groups() <= kMaxDecodeWarpgroups ? 2 : 1;
  } else if (shape.format.kind != WeightKind::kInt8) {
    tiling.serial_blocks =
        std::clamp(kSerialChannels / channels, 1, std::min(kMostSerialBlocks, shape.k_blocks));
  }
  if (ceil_div(shape.k_blocks, tiling.blocks_per_step()) < splits ||
      ceil_div(shape.channels, channels) > kMaxGridY) {
    return;
  }
  const auto streamed = with_rings(tiling, shape.k_blocks, slot_bytes(device, 1));
  if (!streamed) return;
  choice.offer(*streamed);
  if (const auto resident = quantizing(tiling, shape, device)) choice.offer(*resident);
}

void offer_decode_tiles(const PlanRequest& request, const DeviceFacts& device, Choice& choice) {
  for (const int splits : kSplits) {
    const int clusters = device.resident_clusters[splits];
    if (clusters == 0 || (splits > 1 && request.batch_invariant)) continue;
    // The narrowest tile that needs only one wave.
    const int channels = round_up(ceil_div(request.shape.channels, clusters), 8);
    if (channels <= kMaxDecodeWarpgroups * kMmaRows) {
      offer_decode_tile(request, device, channels, splits, choice);
    } else if (splits == 1) {
      offer_decode_tile(request, device, 2 * kMmaRows, splits, choice);
    }
  }
}

/// About 40 KB in flight on each SM keep DRAM busy. The more that runs beside the loads, the more
/// a shorter queue is worth: a quantizer's end, above all, waits for a round trip through it.
int window_kilobytes(const DecodeTiling& tiling, Overlap overlap, bool shares_sm) {
  if (shares_sm) return overlap.early_weights && !tiling.quantizes ? 16 : 32;
  return tiling.quantizes ? 56 : 48;
}

/// Fills in all that changes no result.
DecodeTiling completed(DecodeTiling tiling, const PlanRequest& request, const DeviceFacts& device) {
  const GemmShape& shape = request.shape;
  const int tiles = DecodeSchedule(tiling, shape.tokens, shape.channels).tiles();
  const int step_bytes = tiling.step_weight_bytes();
  const int64_t cta_bytes = int64_t{step_bytes} * tiling.steps(shape.k_blocks);
  if (const auto resident = request.static_scale ? quantizing(tiling, shape, device) : std::nullopt;
      resident && estimate_with_static_scale(*resident, shape, device) <
                      estimate_with_static_scale(tiling, shape, device)) {
    tiling = *resident;
  }
  if (!request.may_quantize) tiling.quantizes = false;

  // Two CTAs share an SM to hide the start of one behind the end of the other: those of successive
  // waves, or, if half an SM holds all of a CTA's weights, those of successive kernels.
  const bool preloads_all = request.overlap.early_weights && request.overlap.early_successor &&
                            cta_bytes <= 96 * kKilobyte;
  const bool shares = preloads_all || tiles > device.resident_clusters[tiling.splits];
  const auto shared =
      shares ? with_rings(tiling, shape.k_blocks, slot_bytes(device, 2)) : std::nullopt;
  const int slot = slot_bytes(device, shared ? 2 : 1);
  tiling = shared ? *shared : with_rings(tiling, shape.k_blocks, slot).value_or(tiling);
  tiling.shared_bytes = slot;
  tiling.repeats = shared && 2 * tiles > device.resident_clusters[tiling.splits];
  tiling.clusters = std::max(tiles, device.resident_clusters[tiling.splits]);

  const int window_bytes =
      window_kilobytes(tiling, request.overlap, shared.has_value()) * kKilobyte;
  // With fewer than three steps, a CTA that has its SM to itself would leave gaps.
  const int window_steps = std::max((window_bytes + step_bytes / 2) / step_bytes, shared ? 1 : 3);
  tiling.window_steps = std::min(window_steps, tiling.weight_steps);
  if (!(shared && preloads_all)) {
    tiling.prefetch.bytes = static_cast<int>(std::min(cta_bytes / 2, kPrefetchBytes));
    // A kernel that quantizes cannot afford to have many loads in front of those of its tokens.
    tiling.prefetch.by_loads = !tiling.quantizes || tiling.prefetch.bytes < kPrefetchBytes;
  }
  return tiling;
}

// --------------------------------------------------------------------------------------- prefill

/// Parts of K meet in the ring, so each tile needs CTAs of its own, all in one wave.
bool can_reduce(const PrefillTiling& tiling, const GemmShape& shape, const DeviceFacts& device) {
  const PrefillTile tile = tiling.tile();
  return shape.k_blocks >= tiling.splits * tile.k_groups() &&
         PrefillLayout(tile).holds_sums(tile, tiling.splits) &&
         int64_t{ceil_div(shape.tokens, tile.tokens)} *
                 ceil_div(shape.n_offset % tile.scale_run() + shape.channels, tile.channels) <=
             device.resident_clusters[tiling.splits];
}

void offer_prefill_tiles(const PlanRequest& request, const DeviceFacts& device, Choice& choice) {
  for (int variant = 0; variant < std::ssize(kPrefillTiles); ++variant) {
    for (const int splits : kSplits) {
      const PrefillTiling tiling{.variant = variant, .splits = splits};
      const bool reduces = splits > 1 || tiling.tile().k_groups() > 1;
      if (reduces && (request.batch_invariant || !can_reduce(tiling, request.shape, device))) break;
      choice.offer(tiling);
      if (!reduces) offer_with_head(tiling, request, device, choice);
    }
  }
}

PrefillTiling completed(PrefillTiling tiling, const PlanRequest& request,
                        const DeviceFacts& device) {
  const GemmShape& shape = request.shape;
  const PrefillTile tile = tiling.tile();
  const int token_tiles = ceil_div(shape.tokens, tile.tokens);
  // Multicast pays where power is the limit. It also keeps two tiles with the same weights on
  // neighbouring SMs when they start one by one, as the previous kernel's CTAs exit.
  const bool chained_pair =
      request.overlap.early_weights && shape.tokens <= kFewTokens && token_tiles % 2 == 0;
  tiling.paired = tiling.splits == 1 && device.resident_clusters[2] * 2 == device.sm_count &&
                  (chained_pair || (tile.k_groups() == 1 && shape.tokens >= kBandTokens));
  if (tiling.paired && token_tiles % 2 == 1) {
    // The idle half of the last pair must not cost a wave.
    const int64_t columns = ceil_div(shape.channels - tiling.first_channel, tile.channels);
    const int64_t sms = device.sm_count;
    tiling.paired =
        ceil_div(columns * (token_tiles + 1), sms) == ceil_div(columns * token_tiles, sms);
  }
  // Tiles with the same weights share L2 requests only from neighbouring SMs. They land on those
  // only if all SMs have room at once, and not one by one as the quantizer's CTAs exit.
  const int64_t groups = int64_t{shape.tokens} * shape.k_blocks;
  tiling.joins_quantizer = token_tiles == 1 || (tile.leaves_registers() &&
                                                groups <= kQuantizerGroupsBeside * device.sm_count);
  const int row_tokens = tile.tokens * (tiling.paired ? 2 : 1);
  tiling.band = ceil_div(std::min(shape.tokens, kBandTokens), row_tokens);
  tiling.clusters =
      std::min(PrefillSchedule(tiling, shape.tokens, shape.channels, shape.n_offset).tiles(),
               device.resident_clusters[tiling.cluster_size()]);
  const int64_t cta_bytes = int64_t{tile.channels} * shape.k_blocks * kBlock / tiling.splits;
  tiling.prefetch.bytes = static_cast<int>(std::min(cta_bytes / 4, kPrefetchBytes));
  return tiling;
}

}  // namespace

Choice choose_direct(const PlanRequest& request, const DeviceFacts& device) {
  Choice choice(request.shape, device);
  if (request.shape.tokens <= kMaxDecodeColumns) offer_decode_tiles(request, device, choice);
  // With so few tokens the prefill kernel never wins, but it takes any K.
  if (request.shape.tokens > kMaxQuantizedTokens || !choice.plan()) {
    offer_prefill_tiles(request, device, choice);
  }
  return choice;
}

GemmPlan complete_direct(const GemmPlan& plan, const PlanRequest& request,
                         const DeviceFacts& device) {
  if (const auto* decode = std::get_if<DecodeTiling>(&plan)) {
    return completed(*decode, request, device);
  }
  return completed(std::get<PrefillTiling>(plan), request, device);
}

}  // namespace quantern
