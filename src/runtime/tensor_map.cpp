#include "runtime/tensor_map.h"

#include <array>

#include "runtime/cuda_calls.h"

namespace quantern {
namespace {

template <class T>
Status encode(Matrix<T> values, int rows, int columns, Boxes boxes, bool folded, CUtensorMap& map) {
  static const auto encode_tiled =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  if (encode_tiled == nullptr) {
    return failure(StatusCode::kUnsupported, "the NVIDIA driver lacks cuTensorMapEncodeTiled");
  }
  const uint64_t box_bytes = boxes.columns * sizeof(T);
  const std::array extents{static_cast<cuuint64_t>(folded ? boxes.columns : columns),
                           static_cast<cuuint64_t>(rows),
                           static_cast<cuuint64_t>(folded ? columns / boxes.columns : 1)};
  const std::array<cuuint64_t, 2> strides{values.row_stride * sizeof(T), box_bytes};
  const std::array box{static_cast<cuuint32_t>(boxes.columns), static_cast<cuuint32_t>(boxes.rows),
                       static_cast<cuuint32_t>(folded ? boxes.count : 1)};
  constexpr std::array<cuuint32_t, 3> kEveryElement{1, 1, 1};
  const CUtensorMapSwizzle swizzle = box_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                       : CU_TENSOR_MAP_SWIZZLE_32B;
  const CUresult result = encode_tiled(
      &map, sizeof(T) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 3,
      values.data, extents.data(), strides.data(), box.data(), kEveryElement.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return {};
  return failure(StatusCode::kCudaError, "encoding a tensor map failed with driver error ", result);
}

}  // namespace

OperandBoxes operand_boxes(const Rows& rows, int box_rows, int lead, int blocks, int k_offset) {
  const bool folded = blocks > 1 && k_offset == 0 && rows.width % kBlock == 0;
  const int end = round_up(lead + rows.count, box_rows) - lead;
  // Filling a few rows costs less than a copy for each block.
  const bool has_edge = end - rows.count >= (folded ? 8 : 1);
  return {rows.count, box_rows, blocks, has_edge ? end - box_rows : end, k_offset, folded};
}

Status encode_operand_maps(const Rows& rows, const OperandBoxes& boxes, OperandMaps& maps) {
  const Matrix<uint8_t> codes = rows.matrix<uint8_t>();
  QUANTERN_TRY(encode(codes, rows.count, rows.width, {boxes.box_rows, kBlock, boxes.blocks},
                      boxes.folded, maps.full));
  if (boxes.edge_row >= rows.count) return {};
  return encode(codes, rows.count, rows.width, {rows.count - boxes.edge_row, kBlock, 1}, false,
                maps.edge);
}

Status encode_output_map(Matrix<uint16_t> values, int rows, int columns, Boxes boxes,
                         OutputMap& output) {
  output.usable = true;
  output.folded = columns % boxes.columns == 0;
  return encode(values, rows, columns, boxes, output.folded, output.map);
}

}  // namespace quantern
