// From vectors of values to their extent and their codes. Every fused and unfused path calls this.
#pragma once

#include "device/vector.cuh"
#include "numerics/scale.h"

namespace quantern {

using Codes = Vector<uint8_t>;

/// The largest magnitude in kCount vectors, as magnitude_bits. It is NaN if any value is.
template <int kCount, class T>
__device__ __forceinline__ uint32_t peak_of(const Vector<T>* vectors) {
  constexpr int kWords = Vector<T>::kWords;
  uint32_t peaks[kCount * kWords];
  memcpy(peaks, vectors, sizeof(peaks));
#pragma unroll
  for (int i = kCount * kWords - 1; i > 0; --i) {
    peaks[(i - 1) / 2] = max_magnitude<kDTypeOf<T>>(peaks[(i - 1) / 2], peaks[i]);
  }
  if constexpr (sizeof(T) == 4) {
    return magnitude_bits(__uint_as_float(peaks[0]));
  } else {
    return magnitude_bits(
        widen_pair(max_magnitude<kDTypeOf<T>>(peaks[0], peaks[0] << 16), kDTypeOf<T>).y);
  }
}

template <CodeFormat kFormat, int kCount, class T>
__device__ __forceinline__ Extent extent_of(const Vector<T>* vectors) {
  if constexpr (kFormat == CodeFormat::kInt8WithZeroPoint) {
    Extent extent;
#pragma unroll
    for (int v = 0; v < kCount; ++v) {
#pragma unroll
      for (const float value : widen(vectors[v]).at) extent.include(value);
    }
    return extent;
  } else {
    return {peak_of<kCount>(vectors)};
  }
}

/// Replaces each side that kFormat uses by `reduce(side)`.
template <CodeFormat kFormat, class Reduce>
__device__ __forceinline__ Extent reduced(Extent extent, Reduce reduce) {
  return {reduce(extent.above),
          kFormat == CodeFormat::kInt8WithZeroPoint ? reduce(extent.below) : 0};
}

/// Whole warps call this together. Each run of `lanes` lanes, a power of two, gets its maximum.
__device__ __forceinline__ uint32_t max_over_lanes(uint32_t value, int lanes) {
  return over_lanes(value, 1, lanes, [](uint32_t own, uint32_t other) { return max(own, other); });
}

/// The quotient of a value under a capped or static scale is clamped to this, lest it overflow.
inline constexpr float kMaxQuotient = 0x1p20F;

/// Whether `encode` is exact for a static scale and zero point. It is for every dynamic one.
__device__ __forceinline__ bool can_encode(float scale, int32_t zero_point) {
  constexpr int kFar = kMaxQuotient / 2;
  return scale > 0x1p-60F && scale < 0x1p60F && zero_point > -kFar && zero_point < kFar;
}

/// `clamps` if a value may lie outside the extent that the coding was made for.
template <CodeFormat kFormat, class T>
__device__ __forceinline__ Codes encode(const Vector<T>& vector, Coding coding, bool clamps) {
  Floats values = widen(vector);
#pragma unroll
  for (float& value : values.at) {
    if (clamps) value = clamp_magnitude(value, coding.by_scale.divisor() * kMaxQuotient);
    value = coding.by_scale(value);
  }
  Codes codes;
#pragma unroll
  for (int word = 0; word < codes.kWords; ++word) {
    const float* four = values.at + 4 * word;
    if constexpr (kFormat == CodeFormat::kFp8) {
      codes.words[word] = fp8_pair(four[0], four[1]) | fp8_pair(four[2], four[3]) << 16;
    } else {
      const int shift = kFormat == CodeFormat::kInt8WithZeroPoint ? coding.zero_point : 0;
      const auto code = [&](int i) { return __float2int_rn(four[i]) + shift; };
      codes.words[word] = push_int8_pair(push_int8_pair(0, code(2), code(3)), code(0), code(1));
    }
  }
  return codes;
}

/// The values whose codes fill 16 bytes. Neighbouring lanes that hold one each make up a block.
template <class T>
struct Chunk {
  Vector<T> vectors[2];
};
inline constexpr int kChunksPerBlock = kBlock / kChunk;

/// Its FP8 codes and their scale, in a group with this peak.
template <class T>
__device__ __forceinline__ std::pair<Chunk<uint8_t>, float> encode_chunk(const Chunk<T>& chunk,
                                                                         uint32_t peak,
                                                                         bool power_of_two) {
  constexpr CodeFormat kFormat = CodeFormat::kFp8;
  const Coding coding = coding_of({peak}, kFormat, power_of_two);
  return {{{encode<kFormat>(chunk.vectors[0], coding, false),
            encode<kFormat>(chunk.vectors[1], coding, false)}},
          coding.by_scale.divisor()};
}

/// Returns `use(chunk)`, with the type that `dtype` gives these bits.
template <class Use>
__device__ __forceinline__ auto with_type(const Chunk<uint16_t>& bits, DType dtype, Use use) {
  if (dtype == DType::kFloat16) return use(reinterpret_bits<Chunk<__half>>(bits));
  return use(reinterpret_bits<Chunk<__nv_bfloat16>>(bits));
}

/// For any scale and zero point. `given(i)` is the pair of those for value i.
template <class T, class Given>
__device__ __forceinline__ Codes encode_slowly(const Vector<T>& vector, bool fp8, Given given) {
  Floats values = widen(vector);
  uint64_t codes = 0;
  // Shifting the values along keeps this loop short, and them in registers.
#pragma unroll 1
  for (int i = 0; i < kVector; ++i) {
    const auto [scale, zero_point] = given(i);
    const float quotient = values.at[0] / scale;
    const uint8_t code = fp8 ? fp8_pair(quotient, 0) : int8_code(quotient, zero_point);
    codes = codes >> 8 | uint64_t{code} << 56;
#pragma unroll
    for (int j = 1; j < kVector; ++j) values.at[j - 1] = values.at[j];
  }
  return reinterpret_bits<Codes>(codes);
}

/// The same, as fast as they allow. `uniform` if all the values have one pair.
template <class T, class Given>
__device__ __forceinline__ Codes encode_given(const Vector<T>& vector, bool fp8, bool uniform,
                                              Given given) {
  if (uniform) {
    if (const auto [scale, zero_point] = given(0); can_encode(scale, zero_point)) {
      const Coding coding{Division(scale), zero_point};
      return fp8 ? encode<CodeFormat::kFp8>(vector, coding, true)
                 : encode<CodeFormat::kInt8WithZeroPoint>(vector, coding, true);
    }
  }
  return encode_slowly(vector, fp8, given);
}

template <class T>
__device__ __forceinline__ Codes encode_given(const Vector<T>& vector, bool fp8, float scale) {
  return encode_given(vector, fp8, true, [&](int) { return std::pair(scale, 0); });
}

}  // namespace quantern
