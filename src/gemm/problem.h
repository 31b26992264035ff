// A checked GEMM, as the planner and both backends see it.
#pragma once

#include "gemm/packing.h"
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

  /// TMA stores whole, aligned 16-byte units.
  [[nodiscard]] bool takes_tma() const { return vectorizable && channels % 8 == 0; }
};

/// FP32 scales, a column per K block.
struct BlockScales {
  Matrix<const float> values;
  int rows = 0;
  int blocks = 0;
};

struct GemmProblem {
  Rows tokens;  ///< FP8 codes, or 16-bit values for a kernel that quantizes them itself.
  BlockScales token_scales;
  Rows weights;
  BlockScales weight_scales;
  GemmOutput out;
  int n_offset = 0;
  int k_offset = 0;
  bool power_of_two_scales = false;
};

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
