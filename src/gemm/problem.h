// A checked GEMM, as the planner and both backends see it.
#pragma once

#include "runtime/rows.h"

namespace quantern {

struct GemmOutput {
  Matrix<uint16_t> values;      ///< [tokens, channels]
  Matrix<const uint16_t> bias;  ///< One row; null data if there is none.
  DType dtype = DType::kBFloat16;
  int tokens = 0;
  int channels = 0;
  bool vectorizable = false;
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

}  // namespace quantern
