// How the decode kernels divide their work and lay out shared memory.
#pragma once

#include "gemm/tiling.h"

namespace quantern {

inline constexpr int kLeastDecodeColumns = 8;
/// Up to this size, weight-only kernels scale sums rather than weights, which rounds differently.
inline constexpr int kMaxScaledSumColumns = 48;
/// Beyond this size the tensor cores set their pace, so unused columns are no longer cheap.
inline constexpr int kSaturatingColumns = 64;
inline constexpr int kMaxDecodeWarpgroups = 4;
/// A warpgroup quantizes 16 groups at a time, and a thread stays with one token.
inline constexpr int kMaxQuantizedTokens = 16;
/// A token that is quantized as a whole has an extent, a scale and a zero point.
inline constexpr int kTokenRecordBytes = 16;

/// Whether a kernel of this size is compiled with a quantizer. With scales by token, it never pays
/// to quantize for wider ones.
constexpr bool can_quantize(OperandFormat format, int columns) {
  return format.kind == WeightKind::kBlockFp8 ||
         (format.scales_totals() && columns <= kMaxQuantizedTokens);
}

/// The least compiled size of wgmma's flexible side that holds `used`.
constexpr int decode_columns(int used) {
  if (used <= kLeastDecodeColumns) return kLeastDecodeColumns;
  return round_up(used, used <= kSaturatingColumns ? 16 : 32);
}

/// Only the wider kernels round as the prefill kernel does.
inline constexpr int kLeastInvariantColumns = decode_columns(kMaxScaledSumColumns + 1);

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
  /// Blocks that share a stage and are added in turn, for a direct kind with one slice. A loader
  /// starts too few copies to give each block its own.
  int serial_blocks = 1;
  /// The math warps quantize 16-bit tokens for a direct kind, and keep all their codes.
  bool quantizes = false;
  int weight_steps = 0;  ///< The depth of the weight ring, which has a stage per step and K group.
  int token_steps = 0;   ///< Likewise. For a direct kind, the token ring has a stage per step.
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
  /// The partial sums that the CTA keeps of each output.
  [[nodiscard]] constexpr int slices() const { return stacked_blocks * k_groups; }
  [[nodiscard]] constexpr int stage_blocks() const { return stacked_blocks * serial_blocks; }
  [[nodiscard]] constexpr int blocks_per_step() const { return stage_blocks() * k_groups; }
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
    return std::max(decode_columns(blocks * tokens), least_columns);
  }
  [[nodiscard]] constexpr int threads() const {
    return warpgroups() * kWarpgroupSize + (k_groups + (quantizes ? 0 : 1)) * kWarpSize;
  }
  /// The loaders take the registers of one more.
  [[nodiscard]] constexpr int most_warpgroups() const {
    return std::min(kRegistersPerSm / (kWarpgroupSize * format.decode_registers(columns())) - 1,
                    kMaxDecodeWarpgroups);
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
  /// rings. TMA and wgmma both swizzle by the address, so tokens may start at any row.
  RingLayout tokens;
  int plane_bytes = 0;
  int weight_scales = 0;
  int token_scales = 0;
  /// Once all of the above is spent, partial sums take its place: from offset 0 the slices, each
  /// of a strip for each 8 channels, of a patch for each 8 tokens.
  int strip_bytes = 0;
  int slice_bytes = 0;
  int inboxes = 0;         ///< For each strip that the CTA owns, one from each other CTA.
  int inbox_barriers = 0;  ///< One for each strip.
  int bytes = 0;

  constexpr DecodeLayout(const DecodeTiling& tiling, int k_blocks)
      : strip_bytes(ceil_div(tiling.tokens, 8) * kPatchBytes),
        slice_bytes(tiling.channels / 8 * strip_bytes),
        inboxes(tiling.slices() * slice_bytes) {
    const int strips = tiling.channels / 8;
    SharedArena arena;
    weights.stages = tiling.weight_steps * tiling.k_groups;
    const int mma_reach = tiling.format.in_registers()
                              ? take_joint_stages(tiling, arena)
                              : take_direct_stages(tiling, k_blocks, arena);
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

  constexpr int take_direct_stages(const DecodeTiling& tiling, int k_blocks, SharedArena& arena) {
    const int blocks = tiling.steps(k_blocks) * tiling.blocks_per_step();
    // wgmma reads whole columns. An odd count spreads a group's stores over all banks.
    const int token_rows = ((blocks - 1) * tiling.tokens + tiling.columns()) | 1;
    weights.code_bytes = tiling.stage_blocks() * tiling.channels * kBlock;
    weights.codes = arena.take_swizzled(weights.stages * weights.code_bytes);
    int mma_reach = arena.size() + (kMmaRows - 8) * kBlock;
    if (tiling.quantizes) {
      plane_bytes = token_rows * 16;
      tokens.code_bytes = tiling.slices() * tiling.tokens * 16;
      tokens.codes = arena.take(8 * plane_bytes);
    } else {
      tokens.stages = tiling.token_steps;
      tokens.code_bytes = tiling.step_token_bytes();
      tokens.codes = arena.take_swizzled(tokens.stages * tokens.code_bytes);
      mma_reach = std::max(mma_reach, arena.size() + tiling.columns() * kBlock);
    }
    if (tiling.format.kind == WeightKind::kBlockFp8) {
      weight_scales = arena.take(blocks * tiling.weight_scale_rows() * 4);
      token_scales = arena.take(token_rows * 4);
    } else if (tiling.quantizes) {
      token_scales = arena.take(kMaxQuantizedTokens * kTokenRecordBytes);
    }
    return mma_reach;
  }

  constexpr int take_joint_stages(const DecodeTiling& tiling, SharedArena& arena) {
    const int weight_bytes = round_up(tiling.step_weight_bytes() / tiling.k_groups, kBlock);
    weights.code_bytes = round_up(weight_bytes + tiling.step_token_bytes() / tiling.k_groups,
                                  tiling.format.stage_alignment());
    weights.control_bytes = 2 * kStageBarrierBytes;
    weights.codes = arena.take_swizzled(weights.stages * weights.code_bytes);
    tokens = weights;
    tokens.codes += weight_bytes;
    return arena.size() + tiling.columns() * kBlock;
  }
};

}  // namespace quantern
