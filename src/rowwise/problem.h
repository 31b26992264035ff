// A row op whose arguments have passed every check.
#pragma once

#include "numerics/hadamard.h"
#include "quantern/row_op.h"
#include "rowwise/scale_grid.h"

namespace quantern {

enum class PrologueKind { kNone, kNorm, kGate, kHadamard };

/// Scales of a tensor or of blocks are found first, by a kernel of their own, and are then static.
enum class Scaling { kNone, kToken, kGroup, kStatic, kTensor, kBlock };

struct NormProblem {
  float eps = 0;
  float inverse_width = 0;
  float weight_offset = -0.0F;  ///< 1, or what changes no weight. For a norm that rounds once.
  bool rounds_once = false;
  Rows weight;
  Rows residual;
  Rows sum;
};

struct GateProblem {
  Activation activation = Activation::kSilu;
  int expert_rows = 0;
  Rows up;
  Rows counts;
};

struct HadamardProblem {
  HadamardSize size;
  float scale = 1;
};

struct RowProblem {
  PrologueKind prologue = PrologueKind::kNone;
  Scaling scaling = Scaling::kNone;
  int width = 0;
  bool power_of_two = false;
  const float* scale_ub = nullptr;
  HadamardProblem hadamard;
  Rows input;
  Rows out;
  Rows codes;
  ScaleGrid grid;
  NormProblem norm;
  GateProblem gate;

  /// Whether a value's result depends on its whole row.
  [[nodiscard]] constexpr bool reduces_rows() const {
    return prologue == PrologueKind::kNorm || scaling == Scaling::kToken;
  }
};

struct DequantizeProblem {
  Rows codes;
  Rows out;
  ScaleGrid grid;
};

}  // namespace quantern
