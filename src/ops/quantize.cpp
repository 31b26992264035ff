#include "quantern/quantize.h"

#include "ops/quantized_tensor.h"
#include "quantern/row_op.h"
#include "rowwise/dispatch.h"

namespace quantern {
namespace {

/// A RowOp takes more formats than the short forms promise.
Status check_fp8_result(const TensorView& codes, const TensorView& scales) {
  QUANTERN_TRY((Argument{"codes", &codes}.check({DType::kFloat8E4M3})));
  return Argument{"scales", &scales}.check({DType::kFloat32});
}

}  // namespace

Status dequantize(const QuantizedTensor& tensor, const TensorView& out, const Launch& launch) {
  const Argument codes{"codes", &tensor.codes};
  const Argument output{"out", &out};
  QUANTERN_TRY(check_extents(codes.name, tensor.codes));
  const int64_t width = tensor.codes.shape[tensor.codes.rank - 1];
  DequantizeProblem problem;
  QUANTERN_TRY(check_quantized(tensor, tensor.codes, width, problem.grid));
  QUANTERN_TRY(output.check({DType::kBFloat16, DType::kFloat16, DType::kFloat32}));
  QUANTERN_TRY(output.check_rows_like(tensor.codes, width));
  QUANTERN_TRY(check_placement(
      {{codes, {"scales", &tensor.scales}, optional_argument("zero_points", tensor.zero_points)}},
      {&output, 1}));
  problem.codes = rows_of(tensor.codes);
  problem.out = rows_of(out);
  return dispatch(problem, out.device, launch);
}

Status quantize_group_fp8(const TensorView& x, const TensorView& codes, const TensorView& scales,
                          const GroupQuantization& options, const Launch& launch) {
  QUANTERN_TRY(check_fp8_result(codes, scales));
  if (options.group_size <= 0) {
    return invalid_argument("group_size is ", options.group_size, ", expected 64 or 128");
  }
  const Quantizer quantizer{.result = {codes, scales, {}, {1, options.group_size}, options.offset},
                            .power_of_two_scales = options.power_of_two_scales};
  return run(RowOp{.x = x, .quantizer = quantizer, .launch = launch});
}

Status quantize_block_fp8(const TensorView& weight, const TensorView& codes,
                          const TensorView& scales, bool power_of_two_scales, CUstream_st* stream) {
  QUANTERN_TRY(check_fp8_result(codes, scales));
  const Quantizer quantizer{.result = {codes, scales, {}, kPerBlock},
                            .power_of_two_scales = power_of_two_scales};
  return run(RowOp{.x = weight, .quantizer = quantizer, .launch = {stream}});
}

}  // namespace quantern
