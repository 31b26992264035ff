// What the tilings of all GEMM kernels are made of. The planner and the kernels both read a tiling,
// so neither keeps a copy of its arithmetic.
#pragma once

#include <algorithm>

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

enum class WeightKind {
  // Direct kinds, which wgmma reads from shared memory. Their K block is 128 bytes.
  kBlockFp8,
  kFp8,  ///< Scaled by token and channel, once all of K is summed.
  kInt8,
  k16Bit,
  // These are dequantized into registers, and their tokens are 16-bit.
  kPacked,  ///< See packed_layout.h.
  kAwq,     ///< As a checkpoint stores it.
};

struct OperandFormat {
  WeightKind kind = WeightKind::kBlockFp8;
  int channel_bytes = kBlock;  ///< What one channel of a K block takes in the ring.

  [[nodiscard]] constexpr bool in_registers() const { return kind >= WeightKind::kPacked; }
  [[nodiscard]] constexpr bool scales_totals() const {
    return kind == WeightKind::kFp8 || kind == WeightKind::kInt8;
  }
  /// Whether codes have 8 bits rather than 4, which takes more instructions and registers.
  [[nodiscard]] constexpr bool has_bytes() const { return channel_bytes >= kBlock; }
  /// The 128-byte rows that a token has in a K block.
  [[nodiscard]] constexpr int token_parts() const { return in_registers() ? 2 : 1; }
  /// A tile's channels are a multiple of this.
  [[nodiscard]] constexpr int channel_step() const {
    return kind == WeightKind::kAwq ? 32 : kind == WeightKind::kPacked ? 16 : 8;
  }
  [[nodiscard]] constexpr int max_decode_columns() const { return in_registers() ? 160 : 32; }
  /// Of a weight-only stage. AWQ's codes are swizzled.
  [[nodiscard]] constexpr int stage_alignment() const {
    return kind == WeightKind::kAwq ? kSwizzleBytes : kBlock;
  }
  /// Capped so that the next kernel's CTA finds room on the SM.
  [[nodiscard]] constexpr int decode_registers(int columns) const {
    if (columns > 128) return 168;
    if (columns >= 64) return columns == 64 ? 96 : 128;
    if (columns == 48) return kind == WeightKind::kAwq || has_bytes() ? 104 : 96;
    return (columns == 32 ? 80 : 72) + (kind == WeightKind::kAwq ? 8 : 0);
  }

  friend constexpr bool operator==(OperandFormat, OperandFormat) = default;
};

}  // namespace quantern
