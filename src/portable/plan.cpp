#include "portable/plan.h"

#include <bit>

namespace quantern {
namespace {

/// One is multiplied while two load.
constexpr int kWantedStages = 3;
/// A few idle SMs cost less than narrower tiles, which each load all tokens.
constexpr double kFullWave = 0.9;
/// The kernel that adds them takes a trip to memory for each so many.
constexpr int kMaxSplits = 16;

// Microseconds, as measured on Hopper. A step is bound by the latency of its instructions.
constexpr double kStepTime = 0.45;
constexpr double kSharedStepTime = 0.6;   ///< With two CTAs on the SM.
constexpr double kTokenChunkTime = 0.07;  ///< For each that a thread copies in a step.
constexpr double kSumKernelTime = 2.3;

class Planner {
 public:
  Planner(const PortableGemm& gemm, TokenTiles tiles, const DeviceFacts& device)
      : gemm_(gemm), tiles_(tiles), device_(device), blocks_(gemm.weights.blocks()) {}

  /// Tiles narrow until each SM has one, and the warps that this frees share K.
  [[nodiscard]] PortableTiling whole(bool may_share_k) const {
    int strips = widest();
    while (strips > 1 && !fills_sms(with_strips(strips))) strips /= 2;
    while (may_share_k && strips > 1 && evens_out(with_strips(strips))) strips /= 2;
    PortableTiling tiling = with_strips(strips);
    if (may_share_k) {
      tiling.k_groups = std::min<int>(kMaxPortableWarps / tiling.strips,
                                      static_cast<int>(std::bit_ceil<unsigned>(blocks_)));
    }
    return with_stages(tiling);
  }

  /// Wide tiles, with so many CTAs along K that each SM has two.
  [[nodiscard]] PortableTiling split() const {
    const auto wanted = [&](const PortableTiling& whole) {
      return std::clamp(static_cast<int>(2 * device_.sm_count / ctas(whole)), 1, kMaxSplits);
    };
    PortableTiling tiling = with_strips(widest());
    if (wanted(tiling) > kMaxSplits / 2) tiling = with_strips(widest() / 2);
    tiling.split_blocks = std::max(ceil_div(blocks_, wanted(tiling)), 2);
    tiling.splits = ceil_div(blocks_, tiling.split_blocks);
    return with_stages(tiling);
  }

  [[nodiscard]] bool fills_sms(const PortableTiling& tiling) const {
    return ctas(tiling) >= kFullWave * device_.sm_count;
  }

  [[nodiscard]] double microseconds(const PortableTiling& tiling) const {
    const double chunks = static_cast<double>(std::min(gemm_.out.tokens, tiling.columns)) *
                          tiling.block_bytes / (tiling.strips * kWarpSize * kChunk);
    const double step =
        (shares_sms(tiling) ? kSharedStepTime : kStepTime) + kTokenChunkTime * chunks;
    const double rate = device_.dram_bytes_per_microsecond;
    const double weights =
        1.0 * tiling.channel_tiles * tiling.strips * tiling.record_bytes * blocks_;
    const double sum = kSumKernelTime + static_cast<double>(partial_bytes(gemm_, tiling)) / rate;
    return std::max(step * ceil_div(tiling.split_blocks, tiling.k_groups), weights / rate) +
           (tiling.splits > 1 ? sum : 0);
  }

 private:
  [[nodiscard]] int widest() const { return kMaxPortableWarps / gemm_.weights.parts; }

  /// With `strips` of each of the weight's parts.
  [[nodiscard]] PortableTiling with_strips(int strips) const {
    const ExpertWeights& weights = gemm_.weights;
    return {
        .columns = tiles_.columns,
        .token_tiles = tiles_.most,
        .channel_tiles = ceil_div(weights.outputs(), strips * kStripChannels),
        .strips = strips * weights.parts,
        .split_blocks = blocks_,
        .record_bytes = weights.packed() ? weights.layout.record_bytes : kStripChannels * kBlock,
        .block_bytes = weights.packed() ? 2 * kBlock : kBlock,
        .token_rows = gemm_.out.tokens < kVector ? gemm_.out.tokens : tiles_.columns};
  }

  [[nodiscard]] double ctas(const PortableTiling& tiling) const {
    return tiles_.likely * tiling.channel_tiles * tiling.splits;
  }
  [[nodiscard]] bool shares_sms(const PortableTiling& tiling) const {
    return ctas(tiling) > device_.sm_count;
  }

  /// Whether narrower tiles would load the SMs more evenly. They cost little with a lone token.
  [[nodiscard]] bool evens_out(const PortableTiling& tiling) const {
    constexpr double kEvenWaves = 2.5;
    const int narrower_steps = blocks_ * tiling.strips / 2 / kMaxPortableWarps;
    return gemm_.has_lone_tokens() && ctas(tiling) < kEvenWaves * device_.sm_count &&
           narrower_steps >= kWantedStages;
  }

  [[nodiscard]] PortableTiling with_stages(PortableTiling tiling) const {
    constexpr int kReservedBytes = 1024;  // For each CTA, by the driver.
    int bytes = device_.shared_bytes_per_cta;
    if (shares_sms(tiling)) bytes = (bytes - kReservedBytes) / 2;
    const auto stages = [&] { return (bytes - tiling.stages_at()) / tiling.stage_bytes(); };
    while (tiling.k_groups > 1 && stages() < kWantedStages) tiling.k_groups /= 2;
    // Only now, since fusion must not change the order of a sum.
    if (gemm_.quantizes) tiling.resident_blocks = blocks_;
    if (stages() < 2) bytes = device_.shared_bytes_per_cta;
    tiling.stages = std::min(
        {stages(), kMaxPortableStages, ceil_div(tiling.split_blocks, tiling.k_groups) + 1});
    return tiling;
  }

  const PortableGemm& gemm_;
  TokenTiles tiles_;
  const DeviceFacts& device_;
  int blocks_;
};

}  // namespace

TokenTiles TokenTiles::dense(int tokens) {
  const auto columns =
      static_cast<int>(std::bit_ceil<unsigned>(std::clamp(tokens, kVector, kMaxPortableColumns)));
  const int tiles = ceil_div(tokens, columns);
  return {columns, tiles, static_cast<double>(tiles)};
}

PortableTiling plan_portable(const PortableGemm& gemm, TokenTiles tiles, bool batch_invariant,
                             const DeviceFacts& device) {
  const Planner planner(gemm, tiles, device);
  const PortableTiling whole = planner.whole(!batch_invariant);
  if (batch_invariant || gemm.of_experts()) return whole;
  // Wide tiles spare loads of tokens. With a lone one, a split can only add busy SMs.
  if (gemm.has_lone_tokens() && planner.fills_sms(whole)) return whole;
  const PortableTiling split = planner.split();
  return split.splits > 1 && planner.microseconds(split) < planner.microseconds(whole) ? split
                                                                                       : whole;
}

}  // namespace quantern
