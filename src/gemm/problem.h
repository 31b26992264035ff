// A checked GEMM, as the planner and both backends see it.
#pragma once

#include "gemm/packing.h"
#include "gemm/scales.h"
#include "gemm/tiling.h"
#include "runtime/rows.h"

namespace quantern {

struct GemmOutput {
  Matrix<uint16_t> values;      ///< [tokens, channels]
  Matrix<const uint16_t> bias;  ///< One row; null data if there is none.
  DType dtype = DType::kBFloat16;
  int tokens = 0;
  int channels = 0;
  bool vectorizable = false;
  bool wide = false;  ///< The values are FP32, and only the bias has `dtype`.

  [[nodiscard]] bool empty() const { return tokens == 0 || channels == 0; }
  /// TMA stores whole, aligned 16-byte units.
  [[nodiscard]] bool takes_tma() const { return vectorizable && channels % 8 == 0 && !wide; }
  [[nodiscard]] QUANTERN_HOST_DEVICE float& wide_value(int token, int channel) const {
    return reinterpret_cast<float*>(values.data)[token * values.row_stride + channel];
  }
};

/// Weights that wgmma reads as they are stored.
template <class Scales>
struct DirectProblem {
  Rows
      tokens;  ///< In the weights' dtype, or 16-bit values for a kernel that quantizes them itself.
  Rows weights;
  Scales scales;
  GemmOutput out;
  int n_offset = 0;
  int k_offset = 0;

  [[nodiscard]] int blocks() const { return ceil_div(k_offset + as_bytes(weights).width, kBlock); }
};

using BlockFp8Problem = DirectProblem<BlockFp8Scales>;
/// 16-bit weights have no scales.
using ScaledProblem = DirectProblem<TotalScales>;

constexpr OperandFormat format_of(const BlockFp8Problem& /*problem*/) { return {}; }
constexpr OperandFormat format_of(const ScaledProblem& problem) {
  if (problem.weights.dtype == DType::kFloat8E4M3) return {WeightKind::kFp8};
  return {problem.weights.dtype == DType::kInt8 ? WeightKind::kInt8 : WeightKind::k16Bit};
}

constexpr OperandFormat format_of(const PackedLayout& layout,
                                  WeightKind kind = WeightKind::kPacked) {
  // The three parts of an AWQ stage each start at a multiple of 128 bytes.
  return {kind, layout.record_bytes / kStripChannels + (kind == WeightKind::kAwq ? 4 : 0)};
}

struct WeightOnlyProblem {
  Rows tokens;
  PackedCodes weight;
  GemmOutput out;
};

/// All rows are 16-byte aligned.
struct AwqWeight {
  PackedLayout layout;  ///< Of the same weight, if it were packed.
  Rows codes;
  Rows scales;
  Rows zero_points;
  int group_size = 0;  ///< A channel's is its padded width.
};

struct AwqProblem {
  Rows tokens;
  AwqWeight weight;
  GemmOutput out;
};

}  // namespace quantern
