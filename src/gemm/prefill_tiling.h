// How the prefill kernels divide their work and lay out shared memory.
#pragma once

#include <array>

#include "gemm/tiling.h"

namespace quantern {

// ---------------------------------------------------------------------------------- direct kinds

inline constexpr int kPrefillMathWarps = 8;

/// A compiled tile. Two warpgroups halve its 128 tokens, or take turns at the K blocks of its 64.
struct PrefillTile {
  int tokens = 0;
  int channels = 0;
  int stages = 0;
  /// The outputs leave through shared memory, in parts where the ring leaves no room for all.
  int store_rounds = 1;

  [[nodiscard]] constexpr int k_groups() const { return 2 * kMmaRows / tokens; }
  /// wgmma's width for block FP8: a tile's totals and one wgmma's sums must fit a thread's
  /// registers.
  [[nodiscard]] constexpr int mma_columns() const {
    return channels > 192 ? channels / 2 : channels;
  }
  /// Tiles start at multiples of this within a weight block, so such runs of channels share a
  /// scale.
  [[nodiscard]] constexpr int scale_run() const {
    return (channels | kBlock) & -(channels | kBlock);
  }
  /// TMA stores boxes of kWarpRows x store_columns().
  [[nodiscard]] constexpr int store_columns() const { return std::min(scale_run(), 64); }
  /// Wide tiles take all of an SM's registers, and move them from the loaders to the math warps.
  /// Narrow ones leave room for the quantizer before or after them.
  [[nodiscard]] constexpr bool trades_registers() const { return channels > 128; }
  [[nodiscard]] constexpr bool leaves_registers() const { return channels <= 96; }
  [[nodiscard]] constexpr int registers() const { return leaves_registers() ? 136 : 168; }
  /// The FP32 totals of one warp.
  [[nodiscard]] constexpr int warp_total_bytes() const { return kWarpRows * channels * 4; }
};

/// As many stages as fit; an even number where the warpgroups take turns.
inline constexpr std::array<PrefillTile, 17> kPrefillTiles{{
    {64, 16, 20},
    {64, 32, 16},
    {64, 48, 14},
    {64, 64, 12},
    {64, 80, 10},
    {64, 96, 10},
    {64, 128, 8},
    {64, 160, 6},
    {64, 192, 6},
    {128, 64, 8},
    {128, 96, 6},
    {128, 112, 6},
    {128, 128, 5},
    {128, 144, 5},
    {128, 160, 5},
    {128, 192, 4},
    {128, 256, 4, 2},
}};

struct PrefillLayout {
  /// A stage holds weight codes then token codes. For block FP8, its control record has token
  /// scales then a weight scale per run.
  RingLayout ring;
  /// Where totals are scaled: one control record, with each channel's scale and weight sum.
  RingLayout channels;
  int staging = 0;  ///< A part for each math warp.
  int warp_staging_bytes = 0;
  int inbox_barriers = 0;  ///< One for each math warp. The inboxes reuse the ring.
  int bytes = 0;

  explicit constexpr PrefillLayout(PrefillTile tile, OperandFormat format = {})
      : warp_staging_bytes(kWarpRows * tile.channels * 2 / tile.store_rounds) {
    SharedArena arena;
    ring.stages = tile.stages;
    ring.code_bytes = (tile.channels + tile.tokens) * kBlock;
    ring.codes = arena.take_swizzled(ring.stages * ring.code_bytes);
    staging = arena.take_swizzled(tile.tokens / kWarpRows * warp_staging_bytes);
    inbox_barriers = arena.take(kPrefillMathWarps * 8);
    if (format.kind == WeightKind::kBlockFp8) {
      ring.control_bytes += round_up(4 * (tile.tokens + tile.channels / tile.scale_run()), 16);
    } else if (format.scales_totals()) {
      channels.stages = 1;
      channels.control_bytes += 8 * tile.channels;
      channels.controls = arena.take(channels.control_bytes);
    }
    ring.controls = arena.take(ring.stages * ring.control_bytes);
    bytes = arena.size();
  }

  /// Whether the ring holds the totals that a CTA gets from its other warpgroup and from other
  /// CTAs.
  [[nodiscard]] constexpr bool holds_sums(PrefillTile tile, int splits) const {
    const int warps = tile.tokens / kWarpRows;
    const int slots = (tile.k_groups() - 1) * warps + ceil_div(warps, splits) * (splits - 1);
    return slots * tile.warp_total_bytes() <= ring.stages * ring.code_bytes;
  }
};

/// Persistent clusters take tiles in turn. A cluster is one CTA, a pair, or the splits of one tile.
struct PrefillTiling {
  int variant = 0;  ///< An index into kPrefillTiles.
  /// Two CTAs take tiles of different tokens, and each multicasts half of the weights.
  bool paired = false;
  int splits = 1;  ///< CTAs that share K. Each tile must then have a cluster to itself.
  int clusters = 0;
  Prefetch prefetch;
  /// Whether the kernel may start while the quantizer before it still runs.
  bool joins_quantizer = true;
  int band = 1;  ///< Token tiles, or pairs of them, that are walked together to stay in L2.
  int first_channel = 0;  ///< See head_of.

  [[nodiscard]] constexpr PrefillTile tile() const { return kPrefillTiles[variant]; }
  [[nodiscard]] constexpr int cluster_size() const { return paired ? 2 : splits; }
};

// -------------------------------------------------------------------------------- packed weights

/// A compiled tile. Each 64 channels take a warpgroup.
struct PackedPrefillTile {
  int tokens = 0;
  int channels = 0;

  [[nodiscard]] constexpr int math_warps() const { return channels / kWarpRows; }
  [[nodiscard]] constexpr int threads() const { return math_warps() * kWarpSize + kWarpgroupSize; }
};

inline constexpr std::array<PackedPrefillTile, 9> kPackedPrefillTiles{{{64, 128},
                                                                       {96, 128},
                                                                       {128, 128},
                                                                       {144, 128},
                                                                       {176, 128},
                                                                       {192, 128},
                                                                       {256, 128},
                                                                       {64, 192},
                                                                       {128, 192}}};

/// How many of those, from the first, have a kernel. TMA cannot swizzle 192 channels of AWQ's rows.
constexpr int packed_prefill_variants(WeightKind kind) {
  return int{kPackedPrefillTiles.size()} - (kind == WeightKind::kAwq ? 2 : 0);
}

struct PackedPrefillLayout {
  RingLayout tokens;   ///< A stage for each part of a block.
  RingLayout weights;  ///< A stage for each block.
  int staging = 0;     ///< A part for each math warp.
  int bytes = 0;

  /// The rings get as much of `limit` bytes as they can use, and reach about equally far along K.
  constexpr PackedPrefillLayout(PackedPrefillTile tile, OperandFormat format, int limit) {
    constexpr int kControlBytes = 1024;
    const int staging_bytes = tile.tokens * tile.channels * 2;
    const int ring_bytes = limit - staging_bytes - kControlBytes;
    tokens.code_bytes = tile.tokens * kBlock;
    weights.code_bytes = round_up(tile.channels * format.channel_bytes, format.stage_alignment());
    const int blocks = ring_bytes / (2 * tokens.code_bytes + weights.code_bytes);
    tokens.stages = (ring_bytes - std::max(blocks, 2) * weights.code_bytes) / tokens.code_bytes;
    weights.stages = (ring_bytes - tokens.stages * tokens.code_bytes) / weights.code_bytes;

    SharedArena arena;
    tokens.codes = arena.take_swizzled(tokens.stages * tokens.code_bytes);
    staging = arena.take_swizzled(staging_bytes);
    weights.codes = arena.take(weights.stages * weights.code_bytes);
    tokens.controls = arena.take(tokens.stages * kStageBarrierBytes);
    weights.controls = arena.take(weights.stages * kStageBarrierBytes);
    bytes = arena.size();
  }
};

/// Persistent clusters take tiles in turn.
struct PackedPrefillTiling {
  int variant = 0;  ///< An index into kPackedPrefillTiles.
  /// Two CTAs take tiles of different channels, and each multicasts half of the tokens.
  bool paired = false;
  int clusters = 0;
  int band = 1;           ///< Token tiles that are walked together to stay in L2.
  int first_channel = 0;  ///< See head_of.

  [[nodiscard]] constexpr PackedPrefillTile tile() const { return kPackedPrefillTiles[variant]; }
  [[nodiscard]] constexpr int cluster_size() const { return paired ? 2 : 1; }
};

}  // namespace quantern
