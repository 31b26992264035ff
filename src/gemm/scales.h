// The scales of GEMMs whose tokens are quantized too, for both backends.
#pragma once

#include "runtime/rows.h"

namespace quantern {

/// FP32 scales, a column per K block.
struct BlockScales {
  Matrix<const float> values;
  int rows = 0;
  int blocks = 0;
};

struct BlockFp8Scales {
  bool power_of_two = false;  ///< For a kernel that quantizes.
  BlockScales weights;
  BlockScales tokens;
};

/// A value for each token or channel. With a stride of 0, they share one.
template <class T>
struct Factors {
  const T* data = nullptr;
  int64_t stride = 0;

  [[nodiscard]] QUANTERN_HOST_DEVICE bool present() const { return data != nullptr; }
  QUANTERN_HOST_DEVICE const T& operator[](int index) const { return data[index * stride]; }
};

/// Scales that apply once all of K is summed.
struct TotalScales {
  struct alignas(8) Token {
    float scale = 0;
    int32_t zero_point = 0;
  };
  struct Channel {
    float scale = 0;
    int32_t weight_sum = 0;
  };

  Factors<float> tokens;  ///< Absent where the kernel finds them.
  Factors<int32_t> zero_points;
  Factors<float> channels;
  Factors<int32_t> weight_sums;  ///< Present if, and only if, the tokens have zero points.

  [[nodiscard]] QUANTERN_HOST_DEVICE Token token(int index) const {
    return {tokens[index], zero_points.present() ? zero_points[index] : 0};
  }
  [[nodiscard]] QUANTERN_HOST_DEVICE Channel channel(int index) const {
    return {channels[index], weight_sums.present() ? weight_sums[index] : 0};
  }
};

/// An INT8 total without its zero point's share. It is exact until this one rounding.
QUANTERN_HOST_DEVICE float centered(int32_t total, int32_t zero_point, int32_t weight_sum) {
  return static_cast<float>(total - int64_t{zero_point} * weight_sum);
}

/// This rounds on its own, so that all kernels do the same, whatever they add next.
QUANTERN_HOST_DEVICE float scaled(float total, float token_scale, float channel_scale) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(total * channel_scale, token_scale);
#else
  return total * channel_scale * token_scale;
#endif
}

}  // namespace quantern
