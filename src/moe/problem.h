// The checked steps of an expert layer, as the planner and both backends see them.
#pragma once

#include "gemm/problem.h"
#include "moe/routing.h"

namespace quantern {

/// The widest token that the portable kernel quantizes, whose codes stay in shared memory.
inline constexpr int kMaxResidentWidth = 8192;

/// All experts' weights. A gated one has two parts, gate and up, and another one.
struct ExpertWeights {
  enum class Format { kBlockFp8, kChannelFp8, kPacked };

  Format format = Format::kBlockFp8;
  int experts = 0;
  int parts = 1;
  int channels = 0;  ///< Of a part.
  int width = 0;
  /// A shard is taken as padded with zeros to the start of its first block, and so are its tokens
  /// or its outputs.
  int n_offset = 0;
  int k_offset = 0;
  uint8_t* codes = nullptr;
  int64_t expert_stride = 0;
  int64_t part_stride = 0;
  int64_t row_stride = 0;
  Matrix<const float> scales;  ///< Of the first part of expert 0.
  int64_t scale_expert_stride = 0;
  int64_t scale_part_stride = 0;
  PackedLayout layout;

  [[nodiscard]] constexpr bool gated() const { return parts == 2; }
  [[nodiscard]] constexpr bool packed() const { return format == Format::kPacked; }
  [[nodiscard]] constexpr bool per_channel() const { return format == Format::kChannelFp8; }
  [[nodiscard]] constexpr int blocks() const { return ceil_div(k_offset + width, kBlock); }
  [[nodiscard]] constexpr int outputs() const { return n_offset + channels; }
  [[nodiscard]] constexpr int64_t start(int expert, int part) const {
    return expert * expert_stride + part * part_stride;
  }
  [[nodiscard]] constexpr Matrix<const float> scales_of(int expert, int part) const {
    return {scales.data + expert * scale_expert_stride + part * scale_part_stride,
            scales.row_stride, scales.column_stride};
  }
};

/// Sums each token's pairs, in the order of their slots.
struct Combination {
  int tokens = 0;
  int channels = 0;
  DType dtype = DType::kBFloat16;
  Matrix<const uint16_t> pair_values;
  Matrix<uint16_t> out;
  Rows weights;  ///< [tokens, top_k]
};

/// out[pair] = tokens[its row] · weightᵀ of its expert; if that is gated, silu(gate) · up.
struct ExpertGemm {
  Routing routing;
  TileTable table;  ///< Absent for a kernel that finds its tiles itself.
  ExpertWeights weights;
  Divisor by_pairs_per_row{1};  ///< From a pair to its row of `tokens`.
  bool power_of_two = false;
  /// Its outputs are only weighted and summed, so their last bits can flip no code.
  bool ends_layer = false;
  DType dtype = DType::kBFloat16;  ///< Of all 16-bit values.
  /// [pairs, weights.outputs()]: 16-bit values, or FP8 codes if there are `out_scales`.
  Matrix<uint8_t> out;
  Matrix<float> out_scales;
  Rows tokens;        ///< FP8 codes, or 16-bit values. Aligned and evenly spaced on a GPU.
  Rows token_scales;  ///< Of codes, with a column for each K block.
};

}  // namespace quantern
