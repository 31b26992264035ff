// How the portable GEMM divides its work. A pure function of the shape and the device.
#pragma once

#include "portable/problem.h"
#include "runtime/device.h"

namespace quantern {

inline constexpr int kMaxPortableWarps = 8;
inline constexpr int kMaxPortableStages = 8;
inline constexpr int kMaxPortableColumns = 64;
/// What shared memory holds of each of a tile's tokens, in front of the stages.
inline constexpr int kTileTokenBytes = 32;

/// The tiles of tokens.
struct TokenTiles {
  int columns = 0;  ///< 8, 16, 32 or 64.
  int most = 0;
  double likely = 0;

  static TokenTiles dense(int tokens);
};

/// A warp multiplies a strip of 16 channels by all of a tile's tokens. A CTA has `strips` of them
/// side by side, for each of `k_groups` that take turns along K; both are powers of two. A stage
/// has a K block for each group:
///
///   each warp's weights | each token's row | each group's token scales | each warp's weight scale
struct PortableTiling {
  int columns = 0;
  int token_tiles = 0;
  int channel_tiles = 0;
  int strips = 0;
  int k_groups = 1;
  /// CTAs along K. With more than one, each has one group, and a second kernel adds their totals.
  int splits = 1;
  int split_blocks = 0;
  int stages = 0;
  int record_bytes = 0;  ///< A warp's weights.
  int block_bytes = 0;   ///< Of a token.
  int token_rows = 0;
  /// Of a token that the kernel quantizes. Their codes and then their scales precede the stages.
  int resident_blocks = 0;

  [[nodiscard]] constexpr int warps() const { return strips * k_groups; }
  /// Padded, so that the rows of an `ldmatrix` fall on different banks.
  [[nodiscard]] constexpr int token_pitch() const { return k_groups * block_bytes + kChunk; }
  [[nodiscard]] constexpr int tokens_at() const { return warps() * record_bytes; }
  [[nodiscard]] constexpr int scales_at() const { return tokens_at() + token_rows * token_pitch(); }
  [[nodiscard]] constexpr int stage_bytes() const {
    return round_up(scales_at() + 4 * (k_groups * columns + warps()), kBlock);
  }
  [[nodiscard]] constexpr int resident_at() const { return columns * kTileTokenBytes; }
  [[nodiscard]] constexpr int resident_scales_at() const {
    return resident_at() + resident_blocks * kBlock;
  }
  [[nodiscard]] constexpr int stages_at() const {
    // The last block's scale is read as the first of a tile's.
    const int scales = resident_blocks > 0 ? resident_blocks + columns : 0;
    return round_up(resident_scales_at() + 4 * scales, kBlock);
  }
  /// The groups' totals then take the stages' place, as [group][token][channel].
  [[nodiscard]] constexpr int total_pitch() const { return strips * kStripChannels + 4; }
  [[nodiscard]] constexpr int shared_bytes() const {
    return stages_at() + std::max(stages * stage_bytes(), 4 * k_groups * columns * total_pitch());
  }
};

constexpr int64_t partial_bytes(const PortableGemm& gemm, const PortableTiling& tiling) {
  return tiling.splits == 1 ? 0 : int64_t{4} * tiling.splits * gemm.out.tokens * gemm.out.channels;
}

/// Only groups and splits bear on the order of a sum. The batch-invariant mode has one of each.
PortableTiling plan_portable(const PortableGemm& gemm, TokenTiles tiles, bool batch_invariant,
                             const DeviceFacts& device);

}  // namespace quantern
