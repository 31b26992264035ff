#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "quantern/quantize.h"

namespace quantern {

// Below, T(v) rounds to the dtype of x. All other arithmetic is FP32.

/// y = T(T(h * r) * weight), with r = 1 / sqrt(mean(h²) + eps) and h = x.
struct RmsNorm {
  std::optional<TensorView> weight;  ///< [K], in the dtype of x or FP32.
  float eps = 1e-6F;
  /// Like x. Then h = T(x + residual), which overwrites it unless there is a `sum` to take h.
  std::optional<TensorView> residual;
  std::optional<TensorView> sum;
  /// Gemma's form: y = T(h * r * (1 + weight)).
  bool unit_offset = false;
  /// That of torch.nn.RMSNorm: y = T(h * r * weight).
  bool round_once = false;
};

enum class Activation { kSilu, kGelu, kGeluTanh };

/// y = T(T(activation(gate)) * up), for rows of x that are the gate and then the up values.
struct GatedActivation {
  Activation activation = Activation::kSilu;
  /// INT32 [E], for x [E, M, 2K]. Only the first counts[e] rows of expert e are read or written.
  std::optional<TensorView> counts;
  std::optional<TensorView> up;  ///< Like x, which is then the gate alone.
};

inline constexpr int64_t kMaxHadamardBlock = 32768;

/// y = T(scale * H x) on each block of a row.
struct Hadamard {
  /// 1, 12, 20 or 28 times a power of two, from 2 to kMaxHadamardBlock. By default K.
  std::optional<int64_t> block_size;
  std::optional<float> scale;  ///< By default 1 / sqrt(block_size).
};

using Prologue = std::variant<std::monostate, RmsNorm, GatedActivation, Hadamard>;

/// One pass over the rows of x: a prologue gives y, which is stored, quantized or both. The
/// quantizer gives the bits that it would give on the stored y.
struct RowOp {
  TensorView x;  ///< BF16, FP16 or FP32 [..., K]. Every tensor may have any strides.
  Prologue prologue;
  std::optional<TensorView> out;  ///< For y, in the dtype of x. It may be x itself.
  std::optional<Quantizer> quantizer;
  Launch launch;
};

Status run(const RowOp& call);

}  // namespace quantern
