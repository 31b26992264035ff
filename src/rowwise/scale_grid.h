// Where the scales and zero points of a quantized tensor lie, for both backends.
#pragma once

#include <algorithm>

#include "numerics/divisor.h"
#include "numerics/scale.h"
#include "quantern/quantize.h"
#include "runtime/rows.h"

namespace quantern {

struct ScaleGrid {
  CodeFormat format = CodeFormat::kFp8;
  int group_rows = 1;
  int group_columns = 1;
  int offset = 0;  ///< Where column 0 lies within its group.
  int groups = 0;  ///< In a row.
  Divisor by_group_rows{1};
  Divisor by_group_columns{1};
  Rows scales;
  Rows zero_points;

  [[nodiscard]] bool empty() const { return scales.count == 0 || groups == 0; }
  [[nodiscard]] QUANTERN_HOST_DEVICE bool packed() const { return scales.dtype == DType::kInt32; }
  [[nodiscard]] QUANTERN_HOST_DEVICE int group_of(int column) const {
    return by_group_columns.divide(column + offset);
  }
  /// Whether the values of any vector share a scale.
  [[nodiscard]] QUANTERN_HOST_DEVICE bool follows_vectors() const {
    return groups == 1 || group_columns % kVector == 0;
  }
};

/// The groups of `values`, as yet without scales.
inline ScaleGrid make_grid(GroupShape group, int offset, const Rows& values) {
  const auto size = [](int64_t extent, int whole) {
    return extent == GroupShape::kWhole ? std::max(whole, 1) : static_cast<int>(extent);
  };
  const int rows = size(group.rows, values.count);
  const int columns = size(group.columns, values.width);
  return {
      .group_rows = rows,
      .group_columns = columns,
      .offset = offset,
      .groups = group.columns == GroupShape::kWhole ? 1 : ceil_div(offset + values.width, columns),
      .by_group_rows = Divisor(rows),
      .by_group_columns = Divisor(columns)};
}

/// The scales and zero points of one row of groups.
class ScaleRow {
 public:
  /// For FP32 scales without zero points.
  QUANTERN_HOST_DEVICE ScaleRow(const ScaleGrid& grid, float* scales, int64_t stride)
      : grid_(grid), scales_(scales), stride_(stride) {}

  QUANTERN_HOST_DEVICE ScaleRow(const ScaleGrid& grid, int group_row)
      : grid_(grid),
        scales_(&grid.scales.at<float>(group_row, 0)),
        stride_(grid.scales.column_stride),
        zero_points_(grid.zero_points.present() ? &grid.zero_points.at<int32_t>(group_row, 0)
                                                : nullptr),
        packed_(grid.packed()) {}

  [[nodiscard]] QUANTERN_HOST_DEVICE float scale(int group) const {
    if (!packed_) return scales_[group * stride_];
    const uint32_t exponent = *packed_byte(group);
    return reinterpret_bits<float>(exponent == 0xFF ? kFloatNanBits : exponent << 23U);
  }

  [[nodiscard]] QUANTERN_HOST_DEVICE int32_t zero_point(int group) const {
    return zero_points_ != nullptr ? zero_points_[group * grid_.zero_points.column_stride] : 0;
  }

  [[nodiscard]] QUANTERN_HOST_DEVICE float value_of(float code, int group) const {
    return (code - static_cast<float>(zero_point(group))) * scale(group);
  }

  QUANTERN_HOST_DEVICE void store(int group, Coding coding, CodeFormat format) const {
    if (format == CodeFormat::kInt8WithZeroPoint) {
      zero_points_[group * grid_.zero_points.column_stride] = coding.zero_point;
    }
    const float scale = coding.by_scale.divisor();
    if (!packed_) {
      scales_[group * stride_] = scale;
      return;
    }
    uint8_t* byte = packed_byte(group);
    *byte = reinterpret_bits<uint32_t>(scale) >> 23U;
    QUANTERN_UNROLL
    for (int pad = 1; pad < 4; ++pad) {
      if (group + 1 == grid_.groups && group % 4 + pad < 4) byte[pad] = 0;
    }
  }

 private:
  [[nodiscard]] QUANTERN_HOST_DEVICE uint8_t* packed_byte(unsigned group) const {
    return reinterpret_cast<uint8_t*>(scales_ + group / 4 * stride_) + group % 4;
  }

  const ScaleGrid& grid_;
  float* scales_;
  int64_t stride_;
  int32_t* zero_points_ = nullptr;
  bool packed_ = false;
};

}  // namespace quantern
