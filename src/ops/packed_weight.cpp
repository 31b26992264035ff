#include "ops/packed_weight.h"

#include <array>

#include "gemm/backends.h"

namespace quantern {
namespace {

/// Their bytes then fit the rows of a tensor.
constexpr int64_t kMaxPackedWeights = int64_t{1} << 33;
constexpr std::array kNames{"codes", "scales", "zero_points"};

Status check_matrix(const Argument& argument, DType dtype, int64_t channels, int64_t columns,
                    bool transposed, Rows& rows) {
  QUANTERN_TRY(argument.check({dtype}));
  if (transposed) std::swap(channels, columns);
  QUANTERN_TRY(argument.check_shape({channels, columns}));
  TensorView view = *argument.tensor;
  if (transposed) {
    std::swap(view.shape[0], view.shape[1]);
    std::swap(view.strides[0], view.strides[1]);
  }
  rows = rows_of(view);
  return {};
}

Status check_codes(const char* name, const CodeMatrix& matrix, const WeightFormat& format,
                   int64_t columns, bool transposed, StoredCodes& codes) {
  const Packing packing = matrix.packing;
  const bool is_fp8 = format.code == WeightCode::kFp8;
  if ((is_fp8 && packing != Packing::kBytes) ||
      (packing == Packing::kAwq && format.code != WeightCode::kInt4)) {
    return invalid_argument(name, " is packed into words that cannot hold ",
                            is_fp8 ? "FP8" : "8-bit", " codes");
  }
  const int64_t per_word = packing == Packing::kBytes ? 1 : 32 / bits_of(format.code);
  const bool by_columns = packing == Packing::kAlongColumns;
  const DType byte = is_fp8 ? DType::kFloat8E4M3 : DType::kUInt8;
  codes = {.packing = packing, .offset = matrix.offset};
  return check_matrix({name, &matrix.tensor}, packing == Packing::kBytes ? byte : DType::kInt32,
                      by_columns ? format.channels : ceil_div(format.channels, per_word),
                      by_columns ? ceil_div(columns, per_word) : columns, transposed, codes.rows);
}

/// One of `stored` and `packed` is read, and the other written.
Status check_pair(const StoredWeight& stored, const PackedWeight& packed, bool packs,
                  WeightPair& pair) {
  QUANTERN_TRY(check_stored(stored, packed.format, kNames, false, pair));
  QUANTERN_TRY(check_packed(packed, pair.packed));
  const Argument codes{kNames[0], &stored.codes.tensor};
  const Argument scales{kNames[1], &stored.scales};
  const Argument zero_points{kNames[2], stored.zero_points ? &stored.zero_points->tensor : nullptr};
  const Argument bytes{"packed", &packed.bytes};
  const Argument order = optional_argument("order", packed.order);
  return packs ? check_placement({{codes, scales, zero_points, order}}, {&bytes, 1})
               : check_placement({{bytes, order}}, {{codes, scales, zero_points}});
}

}  // namespace

Status check_format(const WeightFormat& format) {
  if (format.channels < 0 || format.channels > kMaxWidth || format.width < 1 ||
      format.width > kMaxWidth) {
    return invalid_argument("the weight has shape [", format.channels, ", ", format.width,
                            "], expected 0 to 2^24 channels of 1 to 2^24 columns");
  }
  if (format.channels * format.width > kMaxPackedWeights) {
    return invalid_argument("the weight has shape [", format.channels, ", ", format.width,
                            "], expected at most 2^33 elements");
  }
  const int64_t size = format.group_size;
  if (size != WeightFormat::kPerChannel && size != 32 && size != 64 &&
      (size <= 0 || size > kMaxWidth || size % kBlock != 0)) {
    return invalid_argument("group_size is ", size,
                            ", expected 32, 64, a multiple of 128, or -1 for whole channels");
  }
  if (std::ranges::count(kFloats, format.scale_dtype) == 0) {
    return invalid_argument("scales have dtype ", name_of(format.scale_dtype),
                            ", expected bfloat16 or float16 or float32");
  }
  if (format.code == WeightCode::kFp8 && format.has_zero_points) {
    return invalid_argument("zero_points is given, expected none for FP8 codes");
  }
  return {};
}

Status check_packed(const PackedWeight& weight, PackedCodes& packed) {
  QUANTERN_TRY(check_format(weight.format));
  packed = {PackedLayout(weight.format), static_cast<uint8_t*>(weight.bytes.data)};
  const Argument bytes{"packed", &weight.bytes};
  const auto [rows, row_bytes] = packed.layout.shape();
  QUANTERN_TRY(bytes.check({DType::kUInt8}));
  QUANTERN_TRY(bytes.check_shape({rows, row_bytes}));
  const Rows view = rows_of(weight.bytes);
  QUANTERN_TRY(
      bytes.check_layout(view.vectorizable() && (rows == 1 || view.strides[0] == row_bytes),
                         "it must be dense and 16-byte aligned"));
  if (!weight.order) return {};
  const Argument order{"order", &*weight.order};
  QUANTERN_TRY(order.check({DType::kInt32}));
  QUANTERN_TRY(order.check_shape({weight.format.width}));
  packed.order = static_cast<const int32_t*>(weight.order->data);
  return order.check_layout(rows_of(*weight.order).column_stride == 1, "it must be dense");
}

Status check_stored(const StoredWeight& stored, const WeightFormat& format,
                    const std::array<const char*, 3>& names, bool transposed, WeightPair& pair) {
  QUANTERN_TRY(check_format(format));
  pair.packed.layout = PackedLayout(format);
  pair.group_size = static_cast<int>(format.group_size == WeightFormat::kPerChannel
                                         ? round_up<int64_t>(format.width, kBlock)
                                         : format.group_size);
  const auto groups = ceil_div<int64_t>(format.width, pair.group_size);
  QUANTERN_TRY(check_codes(names[0], stored.codes, format, format.width, transposed, pair.codes));
  QUANTERN_TRY(check_matrix({names[1], &stored.scales}, format.scale_dtype, format.channels, groups,
                            transposed, pair.scales));
  if (stored.zero_points.has_value() != format.has_zero_points) {
    return invalid_argument(names[2], format.has_zero_points ? " is missing" : " is given",
                            ", but the format's has_zero_points says otherwise");
  }
  if (!stored.zero_points) return {};
  return check_codes(names[2], *stored.zero_points, format, groups, transposed, pair.zero_points);
}

Status dispatch(const WordTask& task, Device device, CUstream_st* stream) {
  if (std::visit([](const auto& any) { return any.packed.layout.channels == 0; }, task)) return {};
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda()) return launch_word_task(task, device, stream);
  }
  word_task_on_cpu(task);
  return {};
}

Status packed_shape(const WeightFormat& format, std::array<int64_t, 2>& shape) {
  QUANTERN_TRY(check_format(format));
  shape = PackedLayout(format).shape();
  return {};
}

Status pack(const StoredWeight& stored, const PackedWeight& packed, CUstream_st* stream) {
  PackWord task;
  QUANTERN_TRY(check_pair(stored, packed, true, task));
  return dispatch(task, packed.bytes.device, stream);
}

Status unpack(const PackedWeight& packed, const StoredWeight& stored, CUstream_st* stream) {
  if (stored.codes.packing != Packing::kBytes ||
      (stored.zero_points && stored.zero_points->packing != Packing::kBytes)) {
    return invalid_argument("codes or zero_points is packed into words, expected Packing::kBytes");
  }
  UnpackWord task;
  QUANTERN_TRY(check_pair(stored, packed, false, task));
  return dispatch(task, packed.bytes.device, stream);
}

Status dequantize(const PackedWeight& packed, const TensorView& out, CUstream_st* stream) {
  DequantizeWord task;
  QUANTERN_TRY(check_packed(packed, task.packed));
  const Argument output{"out", &out};
  QUANTERN_TRY(output.check(kFloats));
  QUANTERN_TRY(output.check_shape({packed.format.channels, packed.format.width}));
  QUANTERN_TRY(check_placement(
      {{{"packed", &packed.bytes}, optional_argument("order", packed.order)}}, {&output, 1}));
  task.out = rows_of(out);
  return dispatch(task, out.device, stream);
}

}  // namespace quantern
