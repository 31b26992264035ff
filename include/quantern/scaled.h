// GEMMs with one scale for each token and channel, or with none.
#pragma once

#include <cstdint>
#include <optional>

#include "quantern/gemm.h"
#include "quantern/status.h"
#include "quantern/tensor.h"

namespace quantern {

/// Longer sums of INT8 products could overflow 32 bits.
inline constexpr int64_t kMaxInt8Width = 131056;

struct ScaledWeight {
  TensorView codes;   ///< FP8 or INT8 [N, K]: K % 16 == 0; dense rows, 16-byte aligned on a GPU.
  TensorView scales;  ///< FP32 [N] or [N, 1], or a single one.
  /// INT32 [N], the sum of each channel's INT8 codes. Given if, and only if, tokens have zero
  /// points.
  std::optional<TensorView> sums;
  std::optional<TensorView> bias;  ///< [N], in the output's dtype.
};

/// out = (a - a_zero_points) · codesᵀ * a_scales * scales + bias.
struct ScaledGemm {
  TensorView a;         ///< [..., K] in the dtype of the weight's codes, with any strides.
  TensorView a_scales;  ///< FP32 [..., 1] with evenly spaced rows, or a single one.
  std::optional<TensorView> a_zero_points;  ///< INT32, likewise.
  ScaledWeight weight;
  TensorView out;  ///< BF16 or FP16 [..., N], with dense, evenly spaced rows.
  GemmOptions options;
};

/// The bits of a quantizer followed by ScaledGemm, in one call. Without a static scale it quantizes
/// per token, with zero points if the weight has sums.
struct ScaledLinear {
  TensorView x;                                ///< BF16 or FP16 [..., K], with any strides.
  std::optional<TensorView> input_scale;       ///< One FP32 value.
  std::optional<TensorView> input_zero_point;  ///< One INT32 value, beside that.
  ScaledWeight weight;
  TensorView out;  ///< [..., N] in the dtype of x, with dense, evenly spaced rows.
  GemmOptions options;
};

/// out = x · weightᵀ + bias, with nothing quantized.
struct Linear {
  TensorView x;  ///< BF16 or FP16 [..., K], with any strides.
  TensorView
      weight;  ///< [N, K] in the dtype of x: K % 8 == 0; dense rows, 16-byte aligned on a GPU.
  std::optional<TensorView> bias;  ///< [N], in the dtype of x.
  TensorView out;  ///< [..., N] in the dtype of x or FP32, with dense, evenly spaced rows.
  GemmOptions options;
};

/// Checks the arguments and gives the size of the workspace that `run` needs, often zero.
Status workspace_size(const ScaledGemm& call, int64_t& bytes);
Status workspace_size(const ScaledLinear& call, int64_t& bytes);
Status workspace_size(const Linear& call, int64_t& bytes);

Status run(const ScaledGemm& call, const WorkspaceAllocator& allocate);
Status run(const ScaledLinear& call, const WorkspaceAllocator& allocate);
Status run(const Linear& call, const WorkspaceAllocator& allocate);

}  // namespace quantern
