#include "runtime/tensor_map.h"

#include <algorithm>
#include <array>

#include "runtime/cuda_calls.h"

namespace quantern {
namespace {

template <class T>
Status encode(Matrix<T> values, int rows, int columns, Boxes boxes, bool folded, CUtensorMap& map,
              bool swizzles = true) {
  constexpr int kBytes = sizeof(T);
  return encode_map(
      values.data, kBytes,
      {{folded ? boxes.columns : columns, boxes.columns},
       {rows, boxes.rows, values.row_stride * kBytes},
       {folded ? columns / boxes.columns : 1, folded ? boxes.count : 1, boxes.columns * kBytes}},
      map, swizzles);
}

template <class T>
Matrix<T> viewed_as(const Rows& rows) {
  return {static_cast<T*>(rows.data), rows.strides[0] * size_in_bytes(rows.dtype) / int{sizeof(T)},
          1};
}

}  // namespace

Status encode_map(void* data, int element_bytes, std::initializer_list<Axis> axes, CUtensorMap& map,
                  bool swizzles) {
  static const auto encode_tiled =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  if (encode_tiled == nullptr) {
    return failure(StatusCode::kUnsupported, "the NVIDIA driver lacks cuTensorMapEncodeTiled");
  }
  constexpr std::array<cuuint32_t, 4> kEveryElement{1, 1, 1, 1};
  std::array<cuuint64_t, 4> extents{};
  std::array<cuuint64_t, 4> strides{};
  std::array<cuuint32_t, 4> box{};
  std::ranges::transform(axes, extents.begin(), &Axis::extent);
  std::ranges::transform(axes, strides.begin(), &Axis::stride_bytes);
  std::ranges::transform(axes, box.begin(), &Axis::box);
  const unsigned box_bytes = box[0] * element_bytes;
  const CUtensorMapSwizzle swizzle = !swizzles          ? CU_TENSOR_MAP_SWIZZLE_NONE
                                     : box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_bytes == 64  ? CU_TENSOR_MAP_SWIZZLE_64B
                                                        : CU_TENSOR_MAP_SWIZZLE_32B;
  const CUresult result = encode_tiled(
      &map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
      axes.size(), data, extents.data(), &strides[1], box.data(), kEveryElement.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return {};
  return failure(StatusCode::kCudaError, "encoding a tensor map failed with driver error ", result);
}

OperandBoxes operand_boxes(const Rows& rows, int box_rows, int lead, int blocks, int k_offset) {
  const bool folded = blocks > 1 && k_offset == 0 && rows.width % kBlock == 0;
  const int end = round_up(lead + rows.count, box_rows) - lead;
  // Filling a few rows costs less than a copy for each block.
  const bool has_edge = end - rows.count >= (folded ? 8 : 1);
  return {rows.count, box_rows,
          blocks,     has_edge ? end - box_rows : end,
          k_offset,   kBlock * size_in_bytes(rows.dtype),
          folded};
}

Status encode_operand_maps(const Rows& rows, const OperandBoxes& boxes, OperandMaps& maps) {
  const Matrix<uint8_t> bytes = viewed_as<uint8_t>(rows);
  const int width = as_bytes(rows).width;
  QUANTERN_TRY(encode(bytes, rows.count, width, {boxes.box_rows, kBlock, boxes.blocks},
                      boxes.folded, maps.full));
  if (boxes.edge_row >= rows.count) return {};
  return encode(bytes, rows.count, width, {rows.count - boxes.edge_row, kBlock, 1}, false,
                maps.edge);
}

Status encode_plain_map(const Rows& rows, int box_rows, int box_bytes, bool swizzles,
                        CUtensorMap& map) {
  return encode(viewed_as<uint16_t>(rows), rows.count, rows.width * size_in_bytes(rows.dtype) / 2,
                {box_rows, box_bytes / 2, 1}, false, map, swizzles);
}

Status encode_parted_map(const Rows& rows, int box_rows, int blocks, CUtensorMap& map) {
  return encode_map(rows.data, 1,
                    {{kBlock, kBlock},
                     {rows.count, box_rows, 2 * rows.strides[0]},
                     {rows.width / kBlock, blocks, 2 * kBlock},
                     {2, 2, kBlock}},
                    map);
}

Status encode_output_map(Matrix<uint16_t> values, int rows, int columns, Boxes boxes,
                         OutputMap& output) {
  output.usable = true;
  output.folded = columns % boxes.columns == 0;
  return encode(values, rows, columns, boxes, output.folded, output.map);
}

}  // namespace quantern
