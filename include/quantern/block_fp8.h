#pragma once

#include <cstdint>
#include <optional>

#include "quantern/gemm.h"
#include "quantern/status.h"
#include "quantern/tensor.h"

namespace quantern {

/// A weight as checkpoints store it, or a tensor-parallel shard of one.
struct BlockFp8Weight {
  TensorView codes;   ///< FP8 [N, K]: K % 16 == 0; dense rows, 16-byte aligned on a GPU.
  TensorView scales;  ///< FP32 [ceil((n_offset + N) / 128), ceil((k_offset + K) / 128)].
  std::optional<TensorView> bias;  ///< [N], in the output's dtype.
  int64_t n_offset = 0;            ///< Where row 0 lies within its block.
  int64_t k_offset = 0;            ///< Where column 0 lies within its block. A multiple of 16.
};

/// out = dequantize(a) · dequantize(weight)ᵀ + bias.
struct BlockFp8Gemm {
  TensorView a;         ///< FP8 [..., K], with any strides.
  TensorView a_scales;  ///< FP32 [..., ceil((k_offset + K) / 128)].
  BlockFp8Weight weight;
  TensorView out;  ///< BF16 or FP16 [..., N], with dense, evenly spaced rows.
  GemmOptions options;
};

/// The bits of quantize_group_fp8 followed by BlockFp8Gemm, in one call.
struct BlockFp8Linear {
  TensorView x;  ///< BF16 or FP16 [..., K], with any strides.
  BlockFp8Weight weight;
  TensorView out;  ///< [..., N] in the dtype of x, with dense, evenly spaced rows.
  bool power_of_two_scales = false;
  GemmOptions options;
};

/// Checks the arguments and gives the size of the workspace that `run` needs, often zero.
Status workspace_size(const BlockFp8Gemm& call, int64_t& bytes);
Status workspace_size(const BlockFp8Linear& call, int64_t& bytes);

Status run(const BlockFp8Gemm& call, const WorkspaceAllocator& allocate);
Status run(const BlockFp8Linear& call, const WorkspaceAllocator& allocate);

}  // namespace quantern
