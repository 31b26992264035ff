// Tensors as kernels see them: rows of one width.
#pragma once

#include "numerics/common.h"
#include "quantern/tensor.h"

namespace quantern {

/// The elements that a thread loads, quantizes and stores at once.
inline constexpr int kChunk = 16;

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

/// A tensor [..., width] with any strides. Leading dimensions are merged wherever strides allow.
struct Rows {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int count = 0;
  int width = 0;
  int64_t column_stride = 1;
  /// Every row is dense and starts on a 16-byte boundary.
  bool vectorizable = false;
  /// The merged leading dimensions, innermost first. There is at least one.
  int rank = 1;
  int64_t strides[kMaxRank - 1] = {};
  int extents[kMaxRank - 1] = {};

  /// Where `row` starts, in elements.
  [[nodiscard]] QUANTERN_HOST_DEVICE int64_t offset(int row) const {
    if (rank == 1) return row * strides[0];
    int64_t elements = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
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

  [[nodiscard]] bool evenly_spaced() const { return rank == 1; }

  /// Requires evenly spaced rows.
  template <class T>
  [[nodiscard]] QUANTERN_HOST_DEVICE Matrix<T> matrix() const {
    return {static_cast<T*>(data), strides[0], column_stride};
  }
};

/// Requires a tensor that passed Argument::check.
Rows rows_of(const TensorView& tensor);

}  // namespace quantern
