// kVector consecutive values in registers, and the rows that they are loaded from and stored to.
#pragma once

#include <type_traits>

#include "device/convert.cuh"
#include "device/thread.cuh"
#include "ptx/instructions.cuh"
#include "runtime/rows.h"

namespace quantern {

template <DType kDType>
using Element =
    std::conditional_t<kDType == DType::kFloat32, float,
                       std::conditional_t<kDType == DType::kFloat16, __half, __nv_bfloat16>>;

template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float>    ? DType::kFloat32
                                  : std::is_same_v<T, __half> ? DType::kFloat16
                                                              : DType::kBFloat16;

/// Returns `use.operator()<T>()` for the element type of an FP16 or BF16 `dtype`.
template <class Use>
auto with_16bit_element(DType dtype, Use use) {
  if (dtype == DType::kFloat16) return use.template operator()<__half>();
  return use.template operator()<__nv_bfloat16>();
}

/// Likewise, and for FP32.
template <class Use>
auto with_element(DType dtype, Use use) {
  if (dtype == DType::kFloat32) return use.template operator()<float>();
  return with_16bit_element(dtype, use);
}

/// What one register holds.
template <class T>
using Packed =
    std::conditional_t<std::is_same_v<T, float>, float,
                       std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>>;

template <class T>
struct Vector {
  static constexpr int kWords = kVector * sizeof(T) / 4;
  uint32_t words[kWords];
};

struct Floats {
  float at[kVector];
};

template <class T>
__device__ __forceinline__ Floats widen(const Vector<T>& vector) {
  Floats floats;
#pragma unroll
  for (int i = 0; i < vector.kWords; ++i) {
    if constexpr (sizeof(T) == 4) {
      floats.at[i] = __uint_as_float(vector.words[i]);
    } else {
      const float2 pair = widen_pair(vector.words[i], kDTypeOf<T>);
      floats.at[2 * i] = pair.x;
      floats.at[2 * i + 1] = pair.y;
    }
  }
  return floats;
}

/// Rounds `value(0)` to `value(kVector - 1)` to T.
template <class T, class Value>
__device__ __forceinline__ Vector<T> make_vector(Value value) {
  Vector<T> vector;
#pragma unroll
  for (int i = 0; i < vector.kWords; ++i) {
    if constexpr (sizeof(T) == 4) {
      vector.words[i] = __float_as_uint(value(i));
    } else {
      vector.words[i] = narrow_pair(value(2 * i), value(2 * i + 1), kDTypeOf<T>);
    }
  }
  return vector;
}

/// Arithmetic in T gives the bits of FP32 arithmetic rounded to T: a product is exact in FP32, and
/// FP32 has digits enough that rounding a sum twice changes nothing. The intrinsics never fuse.
template <bool kMultiplies, class T>
__device__ __forceinline__ Vector<T> combine(Vector<T> left, const Vector<T>& right) {
#pragma unroll
  for (int i = 0; i < left.kWords; ++i) {
    auto& word = reinterpret_cast<Packed<T>&>(left.words[i]);
    const auto other = reinterpret_cast<const Packed<T>&>(right.words[i]);
    if constexpr (sizeof(T) == 4) {
      word = kMultiplies ? __fmul_rn(word, other) : __fadd_rn(word, other);
    } else {
      word = kMultiplies ? __hmul2_rn(word, other) : __hadd2_rn(word, other);
    }
  }
  return left;
}

template <class T>
__device__ __forceinline__ Vector<T> operator+(const Vector<T>& left, const Vector<T>& right) {
  return combine<false>(left, right);
}

template <class T>
__device__ __forceinline__ Vector<T> operator*(const Vector<T>& left, const Vector<T>& right) {
  return combine<true>(left, right);
}

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 1, uint8_t,
                                  std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>;

/// Loads every `step`-th value of a row of any float dtype, all at once. Past its end lies
/// `padding`.
template <int kCount>
__device__ __forceinline__ void load_strided_floats(float (&values)[kCount], const Rows& rows,
                                                    int row, int first, int step, float padding) {
  const int64_t start = rows.offset(row) + first * rows.column_stride;
  const auto load = [&](const auto* source) {
    source += start;
#pragma unroll
    for (int i = 0; i < kCount; ++i, source += step * rows.column_stride) {
      values[i] =
          __uint_as_float(first + i * step < rows.width ? __ldca(source = pinned(source)) : 0);
    }
  };
  if (rows.dtype == DType::kFloat32) {
    load(static_cast<const uint32_t*>(rows.data));
  } else {
    load(static_cast<const uint16_t*>(rows.data));
#pragma unroll
    for (float& value : values) value = widen(uint16_t(__float_as_uint(value)), rows.dtype);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = first + i * step < rows.width ? values[i] : padding;
}

/// A thread's access to one row, by the vectors that start at multiples of kVector from `origin`.
/// Each call says how many columns are left from its vector on; those past them read as zero and
/// are not written.
template <class T, RowLayout kLayout>
class RowAccess {
 public:
  using Bits = BitsOf<T>;

  __device__ RowAccess(Bits* row, int64_t column_stride, int origin)
      : stride_(kLayout == RowLayout::kAny ? column_stride : 1),
        start_(pinned(row + origin * stride_)) {}
  __device__ RowAccess(const Rows& rows, int row, int origin)
      : RowAccess(&rows.at<Bits>(row, 0), rows.column_stride, origin) {}

  /// Called ahead of a wait, this gets a TLB miss and the trip to DRAM out of the way.
  __device__ void prefetch(int column, int64_t row_offset = 0) const {
    prefetch_to_l2(start_ + row_offset + column * stride_);
  }

  __device__ Vector<T> load(int column, int left) const {
    Vector<T> vector{};
    if (in_pieces(left)) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const Piece piece = __ldca(reinterpret_cast<const Piece*>(start_ + column) + i);
        memcpy(vector.words + 4 * i, &piece, sizeof(piece));
      }
    } else if (kLayout != RowLayout::kAligned) {
      const Bits* element = start_ + column * stride_;
#pragma unroll
      for (int i = 0; i < kVector; ++i, element += stride_) {
        const uint32_t bits = i < left ? __ldca(element) : 0;
        vector.words[i / kPerWord] |= bits << shift_of(i);
      }
    }
    return vector;
  }

  __device__ void store(int column, int left, const Vector<T>& vector) const {
    if (in_pieces(left)) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        Piece piece;
        memcpy(&piece, vector.words + 4 * i, sizeof(piece));
        __stwb(reinterpret_cast<Piece*>(start_ + column) + i, piece);
      }
    } else if (kLayout != RowLayout::kAligned && kPerWord > 1 && left >= kVector && stride_ == 1) {
      store_unaligned(reinterpret_cast<uint8_t*>(start_ + column), vector);
    } else if (kLayout != RowLayout::kAligned && left > 0) {
      Bits* element = start_ + column * stride_;
#pragma unroll
      for (int i = 0; i < kVector; ++i, element += stride_) {
        if (i < left) __stwb(element, Bits(vector.words[i / kPerWord] >> shift_of(i)));
      }
    }
  }

 private:
  using Piece = std::conditional_t<sizeof(T) == 1, uint2, uint4>;
  static constexpr int kPieces = sizeof(Vector<T>) / sizeof(Piece);
  static constexpr int kPerWord = 4 / sizeof(T);

  __device__ static int shift_of(int element) { return element % kPerWord * 8 * sizeof(T); }
  __device__ bool in_pieces(int left) const {
    if (kLayout != RowLayout::kAny) return kLayout == RowLayout::kAligned && left > 0;
    return left >= kVector && stride_ == 1 &&
           reinterpret_cast<uintptr_t>(start_) % sizeof(Piece) == 0;
  }

  /// Whole words, between a head and a tail. Stores by the element would each cost L2 a request.
  __device__ static void store_unaligned(uint8_t* target, const Vector<T>& vector) {
    constexpr int kLast = Vector<T>::kWords - 1;
    const int head = -reinterpret_cast<uintptr_t>(target) & (4 - sizeof(T));
    auto* words = reinterpret_cast<uint32_t*>(target + head);
    if (head & 1) __stwb(target, uint8_t(vector.words[0]));
    if (head & 2)
      __stwb(reinterpret_cast<uint16_t*>(words) - 1, uint16_t(vector.words[0] >> (head & 1) * 8));
#pragma unroll
    for (int i = 0; i < kLast; ++i) {
      __stwb(words + i, __funnelshift_r(vector.words[i], vector.words[i + 1], 8 * head));
    }
    const uint32_t tail = vector.words[kLast] >> 8 * head;
    if (head == 0) __stwb(words + kLast, tail);
    if (head == 1 || head == 2) __stwb(reinterpret_cast<uint16_t*>(words + kLast), uint16_t(tail));
    if (head & 1) __stwb(target + sizeof(vector) - 1, uint8_t(vector.words[kLast] >> 24));
  }

  int64_t stride_;
  Bits* start_;
};

}  // namespace quantern
