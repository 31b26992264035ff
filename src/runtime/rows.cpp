#include "runtime/rows.h"

#include <algorithm>
#include <bit>

#include "numerics/formats.h"

namespace quantern {

void make_dense(TensorView& view) {
  int64_t stride = 1;
  for (int dim = view.rank - 1; dim >= 0; --dim) {
    view.strides[dim] = stride;
    stride *= std::max<int64_t>(view.shape[dim], 1);
  }
}

TensorView contiguous_view(void* data, DType dtype, std::initializer_list<int64_t> shape,
                           Device device) {
  TensorView view{.data = data, .dtype = dtype, .device = device};
  view.rank = static_cast<int>(shape.size());
  if (view.rank > kMaxRank) return view;  // Every op refuses it.
  std::ranges::copy(shape, view.shape.begin());
  make_dense(view);
  return view;
}

Rows rows_of(const TensorView& tensor) {
  const int last = tensor.rank - 1;
  Rows rows{.data = tensor.data, .dtype = tensor.dtype, .count = 1};
  rows.width = static_cast<int>(tensor.shape[last]);
  rows.column_stride = rows.width > 1 ? tensor.strides[last] : 1;
  rows.rank = 0;
  for (int dim = last - 1; dim >= 0; --dim) {
    const int extent = static_cast<int>(tensor.shape[dim]);
    if (extent == 1) continue;
    rows.count *= extent;
    const int top = rows.rank - 1;
    if (top >= 0 && tensor.strides[dim] == rows.extents[top] * rows.strides[top]) {
      rows.extents[top] *= extent;
    } else {
      rows.extents[rows.rank] = extent;
      rows.strides[rows.rank++] = tensor.strides[dim];
    }
  }
  if (rows.count <= 1) {
    // The stride of a lone row means nothing, so give it one that every load instruction accepts.
    rows.rank = 1;
    rows.extents[0] = rows.count;
    rows.strides[0] = round_up(rows.width, kChunk);
  }
  auto address_bits = reinterpret_cast<uintptr_t>(rows.data);
  for (int dim = 0; dim < rows.rank; ++dim) {
    address_bits |= rows.strides[dim] * size_in_bytes(rows.dtype);
  }
  rows.alignment = rows.column_stride == 1 ? 1 << std::countr_zero(address_bits | 16U) : 0;
  return rows;
}

float value_at(const Rows& rows, int row, int column) {
  return read_float(rows.data, rows.dtype, rows.offset(row) + column * rows.column_stride);
}

Rows as_bytes(Rows rows) {
  rows.width *= size_in_bytes(rows.dtype);
  rows.strides[0] *= size_in_bytes(rows.dtype);
  rows.dtype = DType::kUInt8;
  return rows;
}

}  // namespace quantern
