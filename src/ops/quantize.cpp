#include "quantern/quantize.h"
#include "quantize/backends.h"
#include "runtime/checks.h"

namespace quantern {
namespace {

Status check_tensors(const Argument& input, const Argument& codes, const Argument& scales) {
  QUANTERN_TRY(codes.check({DType::kFloat8E4M3}));
  QUANTERN_TRY(scales.check({DType::kFloat32}));
  QUANTERN_TRY(codes.check_rows_like(*input.tensor, rows_of(*input.tensor).width));
  return check_placement({input}, {codes, scales});
}

}  // namespace

Status quantize_group_fp8(const TensorView& x, const TensorView& codes, const TensorView& scales,
                          const GroupQuantization& options, const Launch& launch) {
  if (options.group_size != 64 && options.group_size != 128) {
    return invalid_argument("group_size is ", options.group_size, ", expected 64 or 128");
  }
  QUANTERN_TRY(check_offset("offset", options.offset, kChunk, options.group_size));
  const Argument input{"x", &x};
  const Argument scale_output{"scales", &scales};
  QUANTERN_TRY(input.check({DType::kBFloat16, DType::kFloat16}));
  QUANTERN_TRY(check_tensors(input, {"codes", &codes}, scale_output));
  const Rows rows = rows_of(x);
  QUANTERN_TRY(
      scale_output.check_rows_like(x, ceil_div(options.offset + rows.width, options.group_size)));
  return quantize({.input = rows,
                   .codes = rows_of(codes),
                   .scales = rows_of(scales),
                   .group_columns = static_cast<int>(options.group_size),
                   .column_offset = static_cast<int>(options.offset),
                   .power_of_two = options.power_of_two_scales},
                  x.device, launch);
}

Status quantize_block_fp8(const TensorView& weight, const TensorView& codes,
                          const TensorView& scales, bool power_of_two_scales, CUstream_st* stream) {
  const Argument input{"weight", &weight};
  const Argument scale_output{"scales", &scales};
  QUANTERN_TRY(input.check({DType::kBFloat16, DType::kFloat16, DType::kFloat32}));
  QUANTERN_TRY(input.check_rank(2));
  QUANTERN_TRY(check_tensors(input, {"codes", &codes}, scale_output));
  const Rows rows = rows_of(weight);
  QUANTERN_TRY(
      scale_output.check_shape({ceil_div(rows.count, kBlock), ceil_div(rows.width, kBlock)}));
  return quantize({.input = rows,
                   .codes = rows_of(codes),
                   .scales = rows_of(scales),
                   .group_rows = kBlock,
                   .power_of_two = power_of_two_scales},
                  weight.device, {.stream = stream});
}

}  // namespace quantern
