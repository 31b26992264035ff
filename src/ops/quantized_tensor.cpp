#include "ops/quantized_tensor.h"

#include <algorithm>

namespace quantern {
namespace {

Status check_group_extent(const char* name, int64_t extent, int64_t most) {
  if (extent == GroupShape::kWhole || (extent > 0 && extent <= most)) return {};
  return invalid_argument("group_shape has ", extent, " ", name, ", expected 1 to ", most,
                          ", or -1 for all");
}

/// A group size is never inferred by dividing: ragged groups would then be misread silently.
Status broadcast_group(const Argument& scales, const Rows& values, GroupShape& group) {
  const Rows rows = rows_of(*scales.tensor);
  if (rows.dtype == DType::kInt32) {
    return invalid_argument("scales has dtype int32; packed scales need a group_shape");
  }
  if ((rows.count != 1 && rows.count != values.count) ||
      (rows.width != 1 && rows.width != values.width)) {
    return invalid_argument("scales is ", rows.count, " by ", rows.width, ", expected 1 or ",
                            values.count, " by 1 or ", values.width, ", or a group_shape");
  }
  group = {rows.count == 1 ? GroupShape::kWhole : 1, rows.width == 1 ? GroupShape::kWhole : 1};
  return {};
}

/// One row of groups may leave its dimension out, and a row for each token may keep the tokens'.
Status check_grid_shape(const Argument& argument, const TensorView& like, int64_t group_rows,
                        int64_t rows, int64_t width) {
  const int rank = argument.tensor->rank;
  if (rows == 1 && rows_of(*argument.tensor).count == 1) {
    return argument.check_rows_like(*argument.tensor, width);
  }
  if (group_rows == 1 && rank != 2) return argument.check_rows_like(like, width);
  return argument.check_shape({rows, width});
}

}  // namespace

Status check_quantized(const QuantizedTensor& tensor, const TensorView& like, int64_t width,
                       ScaleGrid& grid) {
  const Argument codes{"codes", &tensor.codes};
  const Argument scales{"scales", &tensor.scales};
  QUANTERN_TRY(codes.check({DType::kFloat8E4M3, DType::kInt8}));
  QUANTERN_TRY(codes.check_rows_like(like, width));
  QUANTERN_TRY(scales.check({DType::kFloat32, DType::kInt32}));
  const Rows values = rows_of(tensor.codes);

  GroupShape group = tensor.group;
  if (group == kBroadcast) QUANTERN_TRY(broadcast_group(scales, values, group));
  QUANTERN_TRY(check_group_extent("rows", group.rows, kMaxRows));
  QUANTERN_TRY(check_group_extent("columns", group.columns, kMaxWidth));
  const bool whole_rows = group.columns == GroupShape::kWhole;
  QUANTERN_TRY(check_offset("offset", tensor.offset, kChunk,
                            whole_rows ? kChunk : round_up<int64_t>(group.columns, kChunk)));
  grid = make_grid(group, static_cast<int>(tensor.offset), values);
  const int rows = group.rows == GroupShape::kWhole ? 1 : ceil_div(values.count, grid.group_rows);
  grid.scales = rows_of(tensor.scales);
  QUANTERN_TRY(check_grid_shape(scales, like, group.rows, rows,
                                grid.packed() ? ceil_div(grid.groups, 4) : grid.groups));

  grid.format = values.dtype == DType::kInt8 ? CodeFormat::kInt8 : CodeFormat::kFp8;
  if (!tensor.zero_points) return {};
  if (grid.format == CodeFormat::kFp8) {
    return invalid_argument("zero_points is given with float8_e4m3fn codes, expected int8 codes");
  }
  const Argument zero_points{"zero_points", &*tensor.zero_points};
  QUANTERN_TRY(zero_points.check({DType::kInt32}));
  QUANTERN_TRY(check_grid_shape(zero_points, like, group.rows, rows, grid.groups));
  grid.format = CodeFormat::kInt8WithZeroPoint;
  grid.zero_points = rows_of(*tensor.zero_points);
  return {};
}

}  // namespace quantern
