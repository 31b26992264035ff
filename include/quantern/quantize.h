#pragma once

#include <cstdint>
#include <optional>

#include "quantern/launch.h"
#include "quantern/status.h"
#include "quantern/tensor.h"

namespace quantern {

/// The values that share a scale. Rows count over all leading dimensions.
struct GroupShape {
  static constexpr int64_t kWhole = -1;

  int64_t rows = 0;
  int64_t columns = 0;

  friend constexpr bool operator==(GroupShape, GroupShape) = default;
};

inline constexpr GroupShape kPerToken{1, GroupShape::kWhole};
inline constexpr GroupShape kPerTensor{GroupShape::kWhole, GroupShape::kWhole};
inline constexpr GroupShape kPerBlock{128, 128};
/// For scales that exist already: one for the tensor, each row, each column or each element.
inline constexpr GroupShape kBroadcast{0, 0};

/// Values as (code - zero point) * scale. The tensors may have any strides.
struct QuantizedTensor {
  TensorView codes;  ///< FP8 or INT8 [..., K].
  /// FP32 [rows of groups..., columns of groups]. Or packed powers of two: INT32, a quarter as
  /// wide, with the FP32 exponent of group c in byte c % 4 of word c / 4.
  TensorView scales;
  std::optional<TensorView> zero_points;  ///< INT32, one for each group. For INT8 codes.
  GroupShape group = kBroadcast;
  /// Where column 0 lies within its group, for a shard of wider rows. A multiple of 16.
  int64_t offset = 0;
};

/// The last step of a RowOp.
struct Quantizer {
  /// Unless its scales are static, its group is kPerToken, {1, 64} or {1, 128}; without a prologue,
  /// also kPerTensor or kPerBlock.
  QuantizedTensor result;
  /// The scales and zero points are read, not written.
  bool static_scales = false;
  bool power_of_two_scales = false;  ///< Packed scales always are.
  /// One FP32 value that caps the peak of each token or group, so that larger values saturate.
  std::optional<TensorView> scale_ub;
};

/// Writes the values of `tensor` to `out`: BF16, FP16 or FP32 [..., K] with any strides.
Status dequantize(const QuantizedTensor& tensor, const TensorView& out, const Launch& launch = {});

// Short forms of the row ops that feed the block-FP8 GEMM.

struct GroupQuantization {
  int64_t group_size = 128;  ///< 64 or 128.
  bool power_of_two_scales = false;
  int64_t offset = 0;  ///< As in QuantizedTensor.
};

/// Quantizes each group of `x` [..., K] to FP8 `codes` [..., K] and FP32 `scales`
/// [..., ceil((offset + K) / group_size)].
Status quantize_group_fp8(const TensorView& x, const TensorView& codes, const TensorView& scales,
                          const GroupQuantization& options = {}, const Launch& launch = {});

/// Quantizes each 128x128 block of `weight` [N, K] to FP8 `codes` [N, K] and FP32 `scales`
/// [ceil(N / 128), ceil(K / 128)]. It writes weights, so it never overlaps.
Status quantize_block_fp8(const TensorView& weight, const TensorView& codes,
                          const TensorView& scales, bool power_of_two_scales = false,
                          CUstream_st* stream = nullptr);

}  // namespace quantern
