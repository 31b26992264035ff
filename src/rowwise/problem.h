// A row op whose arguments have passed every check.
#pragma once

#include "numerics/hadamard.h"
#include "quantern/row_op.h"
#include "rowwise/scale_grid.h"

namespace quantern {

enum class PrologueKind { kNone, kNorm, kGate, kHadamard };

/// Scales of a tensor or of blocks are found first, and are then static.
enum class Scaling { kNone, kToken, kGroup, kStatic, kTensor, kBlock };

struct NormOptions {
  float eps = 0;
  float inverse_width = 0;
  float weight_offset = -0.0F;  ///< 1, or what changes no weight. For a norm that rounds once.
  bool rounds_once = false;
  bool has_wider_weights = false;  ///< They are FP32, and x is not.
};

struct HadamardOptions {
  HadamardSize size;
  float scale = 1;
};

/// The tensors of values and codes. Any but the input may be absent.
template <class Tensor>
struct RowTensors {
  Tensor input;
  Tensor second;  ///< A norm's residual, or a gate's up values.
  Tensor weight;
  Tensor sum;
  Tensor out;
  Tensor codes;

  constexpr auto all() { return std::array{&input, &second, &weight, &sum, &out, &codes}; }
  [[nodiscard]] constexpr auto all() const {
    return std::array{&input, &second, &weight, &sum, &out, &codes};
  }
};

/// What most kernels read comes first. See RowParams.
struct RowProblem {
  int rows = 0;
  int width = 0;
  const float* scale_ub = nullptr;
  bool power_of_two = false;
  NormOptions norm;
  Activation activation = Activation::kSilu;
  HadamardOptions hadamard;
  PrologueKind prologue = PrologueKind::kNone;
  Scaling scaling = Scaling::kNone;
  RowTensors<Rows> tensors;
  ScaleGrid grid;
  Rows counts;
  int expert_rows = 0;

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
