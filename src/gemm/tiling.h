// How the GEMM kernels divide their work and lay out shared memory. The planner and the kernels
// both read these, so neither keeps a copy of the arithmetic.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "numerics/common.h"

namespace quantern {

inline constexpr int kWarpgroupSize = 128;
inline constexpr int kMmaRows = 64;   ///< wgmma's fixed side.
inline constexpr int kWarpRows = 16;  ///< Those of its rows that one warp holds.
inline constexpr int kRegistersPerSm = 65536;
inline constexpr int kStageBarrierBytes = 16;
/// The 128-byte swizzle repeats after this many, and a tile starts where it does.
inline constexpr int kSwizzleBytes = 1024;
/// Up to this many tokens, all the tiles that read a weight do so at about the same time.
inline constexpr int kFewTokens = 256;

/// Hands out consecutive ranges of a CTA's shared memory.
class SharedArena {
 public:
  constexpr int take(int bytes, int alignment = 16) {
    const int start = round_up(size_, alignment);
    size_ = start + bytes;
    return start;
  }
  constexpr int take_swizzled(int bytes) { return take(bytes, kSwizzleBytes); }
  constexpr void grow_to(int bytes) { size_ = std::max(size_, bytes); }
  [[nodiscard]] constexpr int size() const { return size_; }

 private:
  int size_ = 0;
};

/// The weights that a CTA asks of DRAM as its first act, ahead of its loader.
struct Prefetch {
  int bytes = 0;
  /// Unlike plain prefetches, loads can be evict-first; but the SM's later loads queue behind them.
  bool by_loads = true;
};

/// Each stage of a ring has codes, and a control record: its two barriers, then any scales.
struct RingLayout {
  int stages = 0;
  int codes = 0;
  int code_bytes = 0;
  int controls = 0;
  int control_bytes = kStageBarrierBytes;

  /// Every `count`-th stage from `first` on, as a ring of its own with `stages_each` stages.
  [[nodiscard]] constexpr RingLayout strand(int first, int count, int stages_each) const {
    return {stages_each, codes + first * code_bytes, count * code_bytes,
            controls + first * control_bytes, count * control_bytes};
  }
};

// ---------------------------------------------------------------------------------------- decode

enum class WeightKind {
  kBlockFp8,  ///< wgmma reads it from shared memory.
  kPacked,    ///< See packed_layout.h. It is dequantized into registers, and tokens are 16-bit.
  kAwq,       ///< Likewise, from the layout of a checkpoint.
};

struct OperandFormat {
  WeightKind kind = WeightKind::kBlockFp8;
  int channel_bytes = kBlock;  ///< What one channel of a K block takes in the ring.

  [[nodiscard]] constexpr bool in_registers() const { return kind != WeightKind::kBlockFp8; }
  /// The 128-byte rows that a token has in a K block.
  [[nodiscard]] constexpr int token_parts() const { return in_registers() ? 2 : 1; }
  /// A tile's channels are a multiple of this.
  [[nodiscard]] constexpr int channel_step() const {
    return kind == WeightKind::kAwq ? 32 : kind == WeightKind::kPacked ? 16 : 8;
  }
  [[nodiscard]] constexpr int max_decode_columns() const { return in_registers() ? 64 : 32; }
  /// Capped so that the next kernel's CTA finds room on the SM.
  [[nodiscard]] constexpr int decode_registers(int columns) const {
    if (columns == 64) return 96;
    return (columns == 32 ? 80 : 72) + (kind == WeightKind::kAwq ? 8 : 0);
  }

  friend constexpr bool operator==(OperandFormat, OperandFormat) = default;
};

/// The compiled sizes of wgmma's flexible side are this one, doubled up to the format's limit.
inline constexpr int kLeastDecodeColumns = 8;
/// Up to this size, weight-only kernels scale sums rather than weights, which rounds differently.
inline constexpr int kMaxScaledSumColumns = 32;
inline constexpr int kMaxDecodeWarpgroups = 4;
/// A warpgroup quantizes 16 groups at a time, and a thread stays with one token.
inline constexpr int kMaxQuantizedTokens = 16;

/// A CTA computes `channels` x `tokens` outputs over 1/`splits` of K, in steps of
/// blocks_per_step().
struct DecodeTiling {
  OperandFormat format;
  int channels = 0;
  int tokens = 0;  ///< A power of two; for a weight-only format, 1 or any even number.
  /// K blocks whose channels follow each other in wgmma's rows, 64 to a warpgroup. Each multiplies
  /// its rows by the tokens of all the blocks that they reach into, and keeps the diagonal.
  int stacked_blocks = 1;
  int k_groups = 1;  ///< Sets of warpgroups, which take different blocks of each step.
  int splits = 1;    ///< CTAs in the cluster that shares the tile.
  int least_columns = kLeastDecodeColumns;

  // The rest changes no result.
  /// The math warps quantize 16-bit tokens for block FP8, and keep all their codes.
  bool quantizes = false;
  int weight_steps = 0;  ///< The depth of the weight ring, which has a stage per step and K group.
  int token_steps = 0;   ///< Likewise. For block FP8, the token ring has a stage per step.
  /// Steps of weights in flight. Requests beyond what keeps DRAM busy only queue up, in front of
  /// the latency-bound accesses of this kernel and of the previous one.
  int window_steps = 0;
  Prefetch prefetch;
  /// Overlapping kernels spread evenly over the SMs only if each takes a slot on every one. So CTAs
  /// ask for a slot's worth of shared memory, and spare clusters pad the grid.
  int shared_bytes = 0;
  int clusters = 0;
  /// The padding repeats the first tiles, to the same bits. Where CTAs share SMs, one that left at
  /// once would let the next kernel put two of its own there.
  bool repeats = false;

  [[nodiscard]] constexpr int row_groups() const {
    return ceil_div(stacked_blocks * channels, kMmaRows);
  }
  [[nodiscard]] constexpr int warpgroups() const { return row_groups() * k_groups; }
  [[nodiscard]] constexpr int blocks_per_step() const { return stacked_blocks * k_groups; }
  [[nodiscard]] constexpr int step_weight_bytes() const {
    return blocks_per_step() * channels * format.channel_bytes;
  }
  [[nodiscard]] constexpr int step_token_bytes() const {
    return blocks_per_step() * tokens * format.token_parts() * kBlock;
  }
  /// Weight scales kept per block: a power of two that covers any alignment of the tile.
  [[nodiscard]] constexpr int weight_scale_rows() const { return channels > kBlock ? 4 : 2; }
  [[nodiscard]] constexpr int columns() const {
    int blocks = 1;
    for (int row = 0; row < stacked_blocks * channels; row += kMmaRows) {
      const int end = std::min(ceil_div(row + kMmaRows, channels), stacked_blocks);
      blocks = std::max(blocks, end - row / channels);
    }
    return std::max(static_cast<int>(std::bit_ceil<unsigned>(blocks * tokens)), least_columns);
  }
  [[nodiscard]] constexpr int threads() const {
    return warpgroups() * kWarpgroupSize + (k_groups + (quantizes ? 0 : 1)) * kWarpSize;
  }
  /// Whether an SM has the registers for two CTAs.
  [[nodiscard]] constexpr bool fits_twice() const {
    return ceil_div(2 * threads(), kWarpgroupSize) * kWarpgroupSize *
               format.decode_registers(columns()) <=
           kRegistersPerSm;
  }
  /// The most that one CTA takes.
  [[nodiscard]] constexpr int steps(int k_blocks) const {
    return ceil_div(ceil_div(k_blocks, blocks_per_step()), splits);
  }
};

/// Partial sums travel in patches of 8 channels x 8 tokens, two floats from each lane of a warp.
inline constexpr int kPatchBytes = 8 * 8 * 4;

struct DecodeLayout {
  RingLayout weights;
  /// Resident codes are not a ring, but 8 planes of 16-byte rows: one for each chunk of a block.
  /// 16-bit tokens have a stage right behind each of weights, so that one position serves both
  /// rings.
  RingLayout tokens;
  int plane_bytes = 0;
  int weight_scales = 0;
  int token_scales = 0;
  /// Once all of the above is spent, partial sums take its place: from offset 0 a slice for each
  /// block of a step, of a strip for each 8 channels, of a patch for each 8 tokens.
  int strip_bytes = 0;
  int slice_bytes = 0;
  int inboxes = 0;         ///< For each strip that the CTA owns, one from each other CTA.
  int inbox_barriers = 0;  ///< One for each strip.
  int bytes = 0;

  constexpr DecodeLayout(const DecodeTiling& tiling, int k_blocks)
      : strip_bytes(ceil_div(tiling.tokens, 8) * kPatchBytes),
        slice_bytes(tiling.channels / 8 * strip_bytes),
        inboxes(tiling.blocks_per_step() * slice_bytes) {
    const int strips = tiling.channels / 8;
    SharedArena arena;
    weights.stages = tiling.weight_steps * tiling.k_groups;
    const int mma_reach = tiling.format.in_registers()
                              ? take_joint_stages(tiling, arena)
                              : take_block_fp8_stages(tiling, k_blocks, arena);
    arena.grow_to(inboxes + ceil_div(strips, tiling.splits) * (tiling.splits - 1) * strip_bytes);

    weights.controls = arena.take(weights.stages * weights.control_bytes);
    tokens.controls = tiling.format.in_registers() ? weights.controls + kStageBarrierBytes
                                                   : arena.take(tokens.stages * kStageBarrierBytes);
    inbox_barriers = arena.take(8 * strips);
    arena.grow_to(mma_reach);
    bytes = arena.size();
  }

 private:
  // Both return how far wgmma reads. Its results from past the last stage are dropped.

  constexpr int take_block_fp8_stages(const DecodeTiling& tiling, int k_blocks,
                                      SharedArena& arena) {
    const int blocks = tiling.steps(k_blocks) * tiling.blocks_per_step();
    // wgmma reads at least 8 token rows. An odd count spreads a group's stores over all banks.
    const int token_rows = (blocks * tiling.tokens + 7) | 1;
    weights.code_bytes = tiling.stacked_blocks * tiling.channels * kBlock;
    weights.codes = arena.take_swizzled(weights.stages * weights.code_bytes);
    const int mma_reach = arena.size() + (kMmaRows - 8) * kBlock;
    if (tiling.quantizes) {
      plane_bytes = token_rows * 16;
      tokens.code_bytes = tiling.step_token_bytes() / 8;
      tokens.codes = arena.take(8 * plane_bytes);
    } else {
      tokens.stages = tiling.token_steps;
      tokens.code_bytes = tiling.step_token_bytes();
      tokens.codes = arena.take_swizzled(tokens.stages * tokens.code_bytes);
    }
    weight_scales = arena.take(blocks * tiling.weight_scale_rows() * 4);
    token_scales = arena.take(token_rows * 4);
    return mma_reach;
  }

  /// TMA and wgmma both swizzle by the address, so tokens may start at any row of the pattern.
  constexpr int take_joint_stages(const DecodeTiling& tiling, SharedArena& arena) {
    const int weight_bytes = round_up(tiling.step_weight_bytes() / tiling.k_groups, kBlock);
    weights.code_bytes = round_up(weight_bytes + tiling.step_token_bytes() / tiling.k_groups,
                                  tiling.format.kind == WeightKind::kAwq ? kSwizzleBytes : kBlock);
    weights.control_bytes = 2 * kStageBarrierBytes;
    weights.codes = arena.take_swizzled(weights.stages * weights.code_bytes);
    tokens = weights;
    tokens.codes += weight_bytes;
    return arena.size() + tiling.columns() * kBlock;
  }
};

// --------------------------------------------------------------------------------------- prefill

inline constexpr int kPrefillMathWarps = 8;

/// A compiled tile. Two warpgroups halve its 128 tokens, or take turns at the K blocks of its 64.
struct PrefillTile {
  int tokens = 0;
  int channels = 0;
  int stages = 0;
  /// The outputs leave through shared memory, in parts where the ring leaves no room for all.
  int store_rounds = 1;

  [[nodiscard]] constexpr int k_groups() const { return 2 * kMmaRows / tokens; }
  /// wgmma's width: a tile's totals and one wgmma's sums must fit a thread's registers.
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
  /// A stage holds weight codes then token codes, and token scales then a weight scale per run.
  RingLayout ring;
  int staging = 0;  ///< A part for each math warp.
  int warp_staging_bytes = 0;
  int inbox_barriers = 0;  ///< One for each math warp. The inboxes reuse the ring.
  int bytes = 0;

  explicit constexpr PrefillLayout(PrefillTile tile)
      : warp_staging_bytes(kWarpRows * tile.channels * 2 / tile.store_rounds) {
    SharedArena arena;
    ring.stages = tile.stages;
    ring.code_bytes = (tile.channels + tile.tokens) * kBlock;
    ring.codes = arena.take_swizzled(ring.stages * ring.code_bytes);
    staging = arena.take_swizzled(tile.tokens / kWarpRows * warp_staging_bytes);
    ring.control_bytes += round_up(4 * (tile.tokens + tile.channels / tile.scale_run()), 16);
    ring.controls = arena.take(ring.stages * ring.control_bytes);
    inbox_barriers = arena.take(kPrefillMathWarps * 8);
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

  [[nodiscard]] constexpr PrefillTile tile() const { return kPrefillTiles[variant]; }
  [[nodiscard]] constexpr int cluster_size() const { return paired ? 2 : splits; }
};

// -------------------------------------------------------------------- prefill of packed weights

/// A compiled tile. Each 64 channels take a warpgroup.
struct PackedPrefillTile {
  int tokens = 0;
  int channels = 0;

  [[nodiscard]] constexpr int math_warps() const { return channels / kWarpRows; }
  [[nodiscard]] constexpr int threads() const { return math_warps() * kWarpSize + kWarpgroupSize; }
};

inline constexpr std::array<PackedPrefillTile, 7> kPackedPrefillTiles{
    {{64, 128}, {64, 192}, {96, 128}, {128, 128}, {192, 128}, {256, 128}, {128, 192}}};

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
    weights.code_bytes = tile.channels * format.channel_bytes;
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
  int band = 1;  ///< Token tiles that are walked together to stay in L2.

  [[nodiscard]] constexpr PackedPrefillTile tile() const { return kPackedPrefillTiles[variant]; }
  [[nodiscard]] constexpr int cluster_size() const { return paired ? 2 : 1; }
};

}  // namespace quantern
