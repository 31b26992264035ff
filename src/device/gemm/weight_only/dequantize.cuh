// Turns packed codes into pairs of 16-bit weights.
//
// Instructions are what bounds a 4-bit GEMM, so this takes 5 to isolate 8 codes, 4 to subtract
// their zero points, which is exact, and 4 to scale them unless the sums are scaled instead.
#pragma once

#include "device/gemm/fragment.cuh"
#include "device/vector.cuh"
#include "gemm/packed_layout.h"

namespace quantern {

/// What is multiplied by the scales.
enum class Scaled {
  kTotals,   ///< For a weight without groups.
  kSums,     ///< Those of each group, which takes fewer instructions while tokens are few.
  kWeights,  ///< Which rounds each of them once. The scales have the dtype of the tokens.
  /// Likewise, for scales of another dtype. Each becomes the sum of two values of the tokens'
  /// dtype; or, since FP8 codes pass through FP32 anyway, stays in that.
  kWeightsWidely,
};

/// A group's scales and zero points for a thread's two rows, as they are stored.
struct GroupBits {
  uint2 scales;          ///< Two of 16 bits share the first word.
  uint32_t zero_points;  ///< At the bottom of each half.
  DType dtype;

  /// Pinning all that it may choose keeps branches out of the loop.
  __device__ float2 wide_scales() const {
    auto halves = reinterpret_bits<uint2>(widen_pair(scales.x, DType::kFloat16));
    halves = {pinned(halves.x), pinned(halves.y)};
    const uint2 narrow =
        dtype == DType::kFloat16 ? halves : uint2{scales.x << 16, scales.x & 0xFFFF0000};
    return reinterpret_bits<float2>(dtype == DType::kFloat32 ? scales : narrow);
  }
};

/// A block has up to kGroups groups. kNative scales have the dtype of the tokens.
template <WeightCode kCode, class T, Scaled kWhat, int kGroups = 1,
          bool kNative = kWhat == Scaled::kWeights>
class Dequantizer {
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;

 public:
  using Value = T;
  static constexpr int kBits = bits_of(kCode);
  static constexpr Scaled kScaled = kWhat;
  static constexpr bool kHasNativeScales = kNative;
  /// The weights come out smaller by this factor.
  static constexpr float kShrinkage = kCode == WeightCode::kInt4 && !kIsHalf ? 64 : 1;

  /// `step` counts a block's columns, 16 at a time.
  __device__ static constexpr bool starts_group(int step) {
    return step % (kBlock / 16 / kGroups) == 0;
  }

  /// For `channel` and the one 8 further on.
  template <class Reader>
  __device__ static float2 total_scales(const Reader& reader, int channel) {
    return kWhat == Scaled::kTotals ? reader.channel_scales(channel)
                                    : float2{kShrinkage, kShrinkage};
  }

  template <int kColumns>
  __device__ static void scale_totals(Fragment<kColumns>& totals, float2 scales) {
    if constexpr (kWhat == Scaled::kTotals || kShrinkage != 1) totals.scale_rows(scales);
  }

  __device__ void enter(const GroupBits& group) {
    wide_scales_ = kNative ? widen_pair(group.scales.x, kDTypeOf<T>) : group.wide_scales();
    scales_ = kNative ? pair_of(group.scales.x) : narrowed(wide_scales_);
    const float2 rounded = widen_pair(reinterpret_bits<uint32_t>(scales_), kDTypeOf<T>);
    scale_rests_ = narrowed({wide_scales_.x - rounded.x, wide_scales_.y - rounded.y});
    if constexpr (kCode == WeightCode::kInt8) {
      offsets_ = __hneg2(biased_bytes(group.zero_points));
    } else if constexpr (kIsHalf) {
      offsets_ = __hsub2(pair_of(0x63800000),
                         pair_of(mask_and_flip(group.zero_points, 0x000F000F, kUnitPlace)));
    } else {
      offsets_ = __hmul2(pair_of(group.zero_points & 0x000F000F), pair_of(0xFF00FF00));
    }
  }

  /// Of the group, for the thread's two rows.
  __device__ float2 scales() const { return wide_scales_; }

  /// The operand of the `step`-th 16 columns of those that `words` hold.
  __device__ void step(uint32_t (&rows)[4], const uint32_t (&words)[kBits], int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int half = i % 2;
      Pair pair;
      if constexpr (kCode == WeightCode::kInt4) {
        pair = scaled(from_nibbles(words[step] >> i / 2 * 8, half), half);
      } else if constexpr (kCode == WeightCode::kInt8) {
        pair = scaled(from_bytes(words[2 * step + i / 2] >> 8 * half, half), half);
      } else {
        pair = from_fp8(words[2 * step + i / 2], half);
      }
      rows[i] = reinterpret_bits<uint32_t>(pair);
    }
  }

 private:
  using Pair = Packed<T>;
  /// Twice the power of two whose last place is 1: 1024 in FP16, 128 in BF16.
  static constexpr uint32_t kUnitPlace = kIsHalf ? 0x64006400 : 0x43004300;

  __device__ static Pair pair_of(uint32_t bits) { return reinterpret_bits<Pair>(bits); }
  __device__ static Pair narrowed(float2 values) {
    return pair_of(narrow_pair(values.x, values.y, kDTypeOf<T>));
  }
  __device__ static Pair of_row(Pair both, int half) {
    return half == 0 ? Pair(both.x, both.x) : Pair(both.y, both.y);
  }

  /// The second row's codes are 4 bits higher, and so 16 times as large.
  __device__ Pair from_nibbles(uint32_t word, int half) const {
    const uint32_t mask = 0x000F000F << 4 * half;
    if constexpr (kIsHalf) {
      // 1024 + q, or a sixteenth of 1024 + 16 q. The offsets are -(1024 + z) and -(64 + z).
      return __hfma2(pair_of(mask_and_flip(word, mask, kUnitPlace)),
                     pair_of(half == 0 ? 0x3C003C00 : 0x2C002C00), of_row(offsets_, half));
    } else {
      // BF16 has no room for a constant above them, but its lowest 256 values are multiples of
      // 2^-133. These factors are 2^127 and 2^123, and the offsets -z / 64.
      return __hfma2(pair_of(word & mask), pair_of(half == 0 ? 0x7F007F00 : 0x7D007D00),
                     of_row(offsets_, half));
    }
  }

  /// The signed bytes at the bottom of each half of `word`, plus 1152 in FP16.
  __device__ static Pair biased_bytes(uint32_t word) {
    if constexpr (kIsHalf) {
      return pair_of(mask_and_flip(word, 0x00FF00FF, kUnitPlace | 0x00800080));
    } else {
      // BF16 has room for 7 bits. The sign lands in the exponent, where it turns 128 into 256.
      return __hsub2(pair_of(mask_and_flip(word, 0x007F007F, kUnitPlace)),
                     pair_of(mask_and_flip(word, 0x00800080, kUnitPlace)));
    }
  }

  __device__ Pair from_bytes(uint32_t word, int half) const {
    if constexpr (kWhat != Scaled::kTotals)
      return __hadd2(biased_bytes(word), of_row(offsets_, half));
    return kIsHalf ? __hsub2(biased_bytes(word), pair_of(kUnitPlace | 0x00800080))
                   : biased_bytes(word);
  }

  __device__ Pair scaled(Pair steps, int half) const {
    if constexpr (kWhat == Scaled::kWeights) return __hmul2(steps, of_row(scales_, half));
    if constexpr (kWhat != Scaled::kWeightsWidely) return steps;
    return __hfma2(steps, of_row(scales_, half), __hmul2(steps, of_row(scale_rests_, half)));
  }

  __device__ Pair from_fp8(uint32_t word, int half) const {
    const uint2 rows = widen_word(word);
    const __half2 halves = reinterpret_bits<__half2>(half == 0 ? rows.x : rows.y);
    if constexpr (kWhat != Scaled::kWeightsWidely && kIsHalf) {
      return halves;
    } else {
      const float2 values = __half22float2(halves);
      if constexpr (kWhat != Scaled::kWeightsWidely) return narrowed(values);
      const float scale = half == 0 ? wide_scales_.x : wide_scales_.y;
      return narrowed({values.x * scale, values.y * scale});
    }
  }

  // Of both rows. The compiler drops those that a format does not use.
  Pair offsets_;
  Pair scales_;
  Pair scale_rests_;
  float2 wide_scales_;
};

/// Rare formats share the kernels of a more general one.
template <class T, bool kScalesSums, bool kOnlyInt4, class Use>
Status with_dequantizer_of(const PackedLayout& layout, Use use) {
  using enum WeightCode;
  constexpr int kMany = kBlock / kLeastGroup;
  constexpr Scaled kNarrow = kScalesSums ? Scaled::kSums : Scaled::kWeights;
  constexpr Scaled kWide = kScalesSums ? Scaled::kSums : Scaled::kWeightsWidely;
  const bool native = layout.scale_dtype == kDTypeOf<T>;
  if (kOnlyInt4 || layout.code == kInt4) {
    if (layout.groups == 1) {
      return native ? use(Dequantizer<kInt4, T, kNarrow, 1, true>{})
                    : use(Dequantizer<kInt4, T, kWide>{});
    }
    return native ? use(Dequantizer<kInt4, T, kNarrow, kMany, true>{})
                  : use(Dequantizer<kInt4, T, kWide, kMany>{});
  }
  if constexpr (kOnlyInt4) {
    __builtin_unreachable();
  } else {
    const bool fp8 = layout.code == kFp8;
    if (layout.groups == 0) {
      return fp8 ? use(Dequantizer<kFp8, T, Scaled::kTotals>{})
                 : use(Dequantizer<kInt8, T, Scaled::kTotals>{});
    }
    if (layout.groups > 1) {
      return fp8 ? use(Dequantizer<kFp8, T, Scaled::kWeightsWidely, kMany>{})
                 : use(Dequantizer<kInt8, T, Scaled::kWeightsWidely, kMany>{});
    }
    if (fp8) return use(Dequantizer<kFp8, T, Scaled::kWeightsWidely>{});
    return native ? use(Dequantizer<kInt8, T, kNarrow, 1, true>{})
                  : use(Dequantizer<kInt8, T, kWide>{});
  }
}

/// Returns `use(dequantizer)` with the one for these weights and tokens.
template <bool kScalesSums, bool kOnlyInt4, class Use>
Status with_dequantizer(const PackedLayout& layout, DType dtype, Use use) {
  if (dtype == DType::kFloat16)
    return with_dequantizer_of<__half, kScalesSums, kOnlyInt4>(layout, use);
  return with_dequantizer_of<__nv_bfloat16, kScalesSums, kOnlyInt4>(layout, use);
}

}  // namespace quantern
