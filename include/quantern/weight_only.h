// GEMMs of 16-bit activations with 4-bit or 8-bit weights.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "quantern/gemm.h"
#include "quantern/status.h"
#include "quantern/tensor.h"

namespace quantern {

enum class WeightCode { kInt4, kInt8, kFp8 };

/// A weight [channels, width] whose values are (code - zero point) * scale. Integer codes are
/// unsigned.
struct WeightFormat {
  static constexpr int64_t kPerChannel = -1;

  WeightCode code = WeightCode::kInt4;
  int64_t channels = 0;
  int64_t width = 0;
  /// The columns that share a scale: 32, 64, a multiple of 128, or kPerChannel. The last group may
  /// be short.
  int64_t group_size = kPerChannel;
  DType scale_dtype = DType::kFloat16;  ///< FP16, BF16 or FP32. Packing keeps every bit.
  /// Without them, an integer's zero point is half its range. FP8 has none.
  bool has_zero_points = false;
};

/// How a tensor holds a matrix of codes [channels, columns].
enum class Packing {
  kBytes,          ///< One to a byte: UINT8, or FP8 for FP8 codes.
  kAlongColumns,   ///< INT32 words of consecutive columns, the first in the lowest bits.
  kAlongChannels,  ///< INT32 words of consecutive channels, likewise.
  kAwq,            ///< INT32 words of 4-bit channels 0, 2, 4, 6, 1, 3, 5, 7.
};

/// Its first dimension is the channels, so a checkpoint's tensor may need a transposed view.
struct CodeMatrix {
  TensorView tensor;
  Packing packing = Packing::kBytes;
  int offset = 0;  ///< Added to each code, which wraps around. GPTQ v1's zero points need 1.
};

/// A weight as a checkpoint stores it. The tensors may have any strides.
struct StoredWeight {
  CodeMatrix codes;
  TensorView scales;                      ///< [channels, groups]
  std::optional<CodeMatrix> zero_points;  ///< Of [channels, groups].
};

/// A weight in the layout that the kernels read. That is private and may change with any release,
/// so never store it.
struct PackedWeight {
  WeightFormat format;
  TensorView bytes;  ///< Dense UINT8 of packed_shape, 16-byte aligned.
  /// For act-order: a dense INT32 permutation [width] that lists the columns group by group.
  std::optional<TensorView> order;
};

Status packed_shape(const WeightFormat& format, std::array<int64_t, 2>& shape);

// These write weights, so they never overlap their neighbours on the stream.

/// Fills `packed.bytes`.
Status pack(const StoredWeight& stored, const PackedWeight& packed, CUstream_st* stream = nullptr);
/// The inverse, to codes and zero points in Packing::kBytes.
Status unpack(const PackedWeight& packed, const StoredWeight& stored,
              CUstream_st* stream = nullptr);
/// Writes the values to `out`: BF16, FP16 or FP32 [channels, width] with any strides.
Status dequantize(const PackedWeight& packed, const TensorView& out, CUstream_st* stream = nullptr);

/// out = x · weightᵀ + bias.
struct WeightOnlyLinear {
  TensorView x;  ///< BF16 or FP16 [..., width], with any strides.
  PackedWeight weight;
  std::optional<TensorView> bias;  ///< [channels], in the dtype of x.
  TensorView out;  ///< [..., channels] in the dtype of x, with dense, evenly spaced rows.
  GemmOptions options;
};

/// The same on the tensors of an AutoAWQ checkpoint, for callers that do not pack.
struct AwqLinear {
  TensorView x;
  TensorView qweight;        ///< INT32 [K, N / 8]
  TensorView scales;         ///< FP16 or BF16 [groups, N]
  TensorView qzeros;         ///< INT32 [groups, N / 8]
  int64_t group_size = 128;  ///< As in WeightFormat.
  std::optional<TensorView> bias;
  TensorView out;
  GemmOptions options;
};

/// Checks the arguments and gives the size of the workspace that `run` needs, often zero.
Status workspace_size(const WeightOnlyLinear& call, int64_t& bytes);
Status workspace_size(const AwqLinear& call, int64_t& bytes);

Status run(const WeightOnlyLinear& call, const WorkspaceAllocator& allocate);
Status run(const AwqLinear& call, const WorkspaceAllocator& allocate);

}  // namespace quantern
