// Tensors as kernels see them: rows of one width.
#pragma once

#include <algorithm>

#include "numerics/common.h"
#include "quantern/tensor.h"

namespace quantern {

/// The elements that a thread loads or stores at once.
inline constexpr int kVector = 8;
/// Two vectors, whose 8-bit codes fill the 16 bytes by which TMA and wgmma address memory.
inline constexpr int kChunk = 16;

/// What code may assume about rows.
enum class RowLayout {
  kAligned,  ///< Dense, and made of whole, aligned vectors.
  kRagged,   ///< Dense.
  kAny,
};

/// Evenly spaced rows.
template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  QUANTERN_HOST_DEVICE T& operator()(int64_t row, int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
};

/// Evenly spaced rows of INT32 or INT64, as users have their indices in either.
struct IndexMatrix {
  Matrix<const int32_t> words;
  bool wide = false;

  /// Saturates to 32 bits.
  QUANTERN_HOST_DEVICE int operator()(int row, int column) const {
    const int32_t* const word = &words(row, column);
    if (!wide) return *word;
    return static_cast<int>(
        std::clamp<int64_t>(*reinterpret_cast<const int64_t*>(word), INT32_MIN, INT32_MAX));
  }
};

/// A tensor [..., width] with any strides. Leading dimensions are merged wherever strides allow.
struct Rows {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int count = 0;
  int width = 0;
  int64_t column_stride = 1;
  /// The bytes, up to 16, at a multiple of which every row starts. Zero unless rows are dense.
  int alignment = 0;
  /// The merged leading dimensions, innermost first. There is at least one.
  int rank = 1;
  int64_t strides[kMaxRank - 1] = {};
  int extents[kMaxRank - 1] = {};

  /// Where `row` starts, in elements.
  [[nodiscard]] QUANTERN_HOST_DEVICE int64_t offset(int row) const {
    if (rank == 1) [[likely]]
      return row * strides[0];
    int64_t elements = 0;
    QUANTERN_NO_UNROLL
    for (int dim = 0; dim < rank; ++dim) {
      elements += row % extents[dim] * strides[dim];
      row /= extents[dim];
    }
    return elements;
  }

  template <class T>
  [[nodiscard]] QUANTERN_HOST_DEVICE T& at(int row, int column) const {
    return static_cast<T*>(data)[offset(row) + column * column_stride];
  }

  /// An optional tensor that was not given has no data.
  [[nodiscard]] QUANTERN_HOST_DEVICE bool present() const { return data != nullptr; }
  [[nodiscard]] bool evenly_spaced() const { return rank == 1; }
  [[nodiscard]] QUANTERN_HOST_DEVICE bool vectorizable() const { return alignment == 16; }

  /// Whether a backend can take the rows whole: a GPU moves them by vectors.
  [[nodiscard]] bool dense_for(Device device) const {
    return device.is_cuda() ? vectorizable() : column_stride == 1;
  }

  /// Requires evenly spaced rows.
  template <class T>
  [[nodiscard]] QUANTERN_HOST_DEVICE Matrix<T> matrix() const {
    return {static_cast<T*>(data), strides[0], column_stride};
  }

  /// Likewise.
  [[nodiscard]] IndexMatrix indices() const {
    const int words = size_in_bytes(dtype) / 4;
    return {{static_cast<const int32_t*>(data), words * strides[0], words * column_stride},
            words == 2};
  }
};

/// Requires a tensor that passed Argument::check.
Rows rows_of(const TensorView& tensor);

/// Of rows of floats in host memory.
float value_at(const Rows& rows, int row, int column);

/// Requires dense, evenly spaced rows.
Rows as_bytes(Rows rows);

}  // namespace quantern
