#pragma once

#include <cstdint>

#include "quantern/launch.h"
#include "quantern/status.h"
#include "quantern/tensor.h"

namespace quantern {

struct GroupQuantization {
  int64_t group_size = 128;  ///< 64 or 128.
  bool power_of_two_scales = false;
  /// Where column 0 lies within its group, for a shard of wider rows. A multiple of 16.
  int64_t offset = 0;
};

/// Quantizes each group of `x` [..., K] (BF16 or FP16) to FP8 `codes` [..., K] and FP32 `scales`
/// [..., ceil((offset + K) / group_size)]. All three may have any strides.
Status quantize_group_fp8(const TensorView& x, const TensorView& codes, const TensorView& scales,
                          const GroupQuantization& options = {}, const Launch& launch = {});

/// Quantizes each 128x128 block of `weight` [N, K] (BF16, FP16 or FP32) to FP8 `codes` [N, K] and
/// FP32 `scales` [ceil(N / 128), ceil(K / 128)]. It writes weights, so it never overlaps.
Status quantize_block_fp8(const TensorView& weight, const TensorView& codes,
                          const TensorView& scales, bool power_of_two_scales = false,
                          CUstream_st* stream = nullptr);

}  // namespace quantern
