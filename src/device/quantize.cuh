// Group quantization of 16-bit rows, a chunk per thread. Every fused and unfused path calls this.
#pragma once

#include "device/convert.cuh"
#include "device/thread.cuh"
#include "numerics/scale.h"
#include "ptx/instructions.cuh"
#include "runtime/rows.h"

namespace quantern {

/// kChunk consecutive 16-bit values.
struct Chunk {
  uint32_t pairs[kChunk / 2];
};

struct QuantizedChunk {
  uint4 codes;
  float scale;
};

/// Reads one row of a tensor. Whatever lies outside the tensor reads as zero.
class RowReader {
 public:
  __device__ RowReader(const Rows& rows, int row)
      : start_(pinned(&rows.at<uint16_t>(row, 0))),
        stride_(rows.column_stride),
        width_(pinned(row < rows.count ? rows.width : 0)),
        vector_width_(pinned(rows.vectorizable ? width_ / kChunk * kChunk : 0)) {}

  /// Called ahead of a wait, this gets the address arithmetic and any TLB miss out of the way.
  __device__ void prefetch(int column) const {
    if (unsigned(column) < vector_width_) prefetch_to_l2(start_ + column);
  }

  /// `column` is a multiple of kChunk.
  __device__ Chunk load(int column, bool wanted = true) const {
    Chunk chunk{};
    if (wanted && unsigned(column) < vector_width_) {
      const auto* vectors = reinterpret_cast<const uint4*>(start_ + column);
      const uint4 low = __ldca(vectors);
      const uint4 high = __ldca(vectors + 1);
      chunk = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    } else if (wanted && unsigned(column) < width_) {
      // A loop that shifts the pairs along keeps this rare path short and in registers.
#pragma unroll 1
      for (int at = column; at < column + kChunk; at += 2) {
#pragma unroll
        for (int i = 1; i < kChunk / 2; ++i) chunk.pairs[i - 1] = chunk.pairs[i];
        chunk.pairs[kChunk / 2 - 1] = element(at) | element(at + 1) << 16;
      }
    }
    return chunk;
  }

 private:
  __device__ uint32_t element(int column) const {
    return column < width_ ? __ldca(start_ + column * stride_) : 0;
  }

  const uint16_t* start_;
  int64_t stride_;
  unsigned width_;
  unsigned vector_width_;
};

/// Whole warps call this together. Each run of `lanes` (4 or 8) lanes holds one group.
__device__ __forceinline__ QuantizedChunk quantize_chunk(const Chunk& chunk, DType dtype, int lanes,
                                                         bool power_of_two) {
  constexpr uint32_t kMagnitudes = 0x7FFF7FFF;
  uint32_t peaks = 0;
#pragma unroll
  for (const uint32_t pair : chunk.pairs) peaks = __vmaxu2(peaks, pair & kMagnitudes);
  uint32_t peak = max(peaks >> 16, peaks & 0xFFFF);
  peak = max(peak, __shfl_xor_sync(~0U, peak, 1));
  peak = max(peak, __shfl_xor_sync(~0U, peak, 2));
  peak = max(peak, __shfl_xor_sync(~0U, peak, lanes / 2));
  const float scale = fp8_scale(magnitude_bits(widen(peak, dtype)), power_of_two);

  // One correction step gives the codes of an IEEE division; the tests try every 16-bit input. The
  // excess is subtracted, rather than a remainder added, to keep the sign of -0.
  const float reciprocal = approximate_reciprocal(scale);
  const auto divide = [&](float value) {
    const float estimate = value * reciprocal;
    const float excess = fmaf(estimate, scale, -value);
    return fmaf(-excess, reciprocal, estimate);
  };
  const auto encode = [&](DType known_dtype) {
    uint32_t words[kChunk / 4] = {};
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) {
      const float2 values = widen_pair(chunk.pairs[i], known_dtype);
      words[i / 2] |= fp8_pair(divide(values.x), divide(values.y)) << (i % 2 * 16);
    }
    return uint4{words[0], words[1], words[2], words[3]};
  };
  return {dtype == DType::kFloat16 ? encode(DType::kFloat16) : encode(DType::kBFloat16), scale};
}

}  // namespace quantern
