#include "ops/gemm_call.h"

#include <array>

#include "runtime/device.h"

namespace quantern {

Status check_product(const Argument& input, int channels, int width,
                     const std::optional<TensorView>& bias, const TensorView& out,
                     GemmOutput& result, bool may_be_wide) {
  QUANTERN_TRY(input.check_rows_like(*input.tensor, width));
  const Argument output{"out", &out};
  QUANTERN_TRY(may_be_wide ? output.check({input.tensor->dtype, DType::kFloat32})
                           : output.check({DType::kBFloat16, DType::kFloat16}));
  QUANTERN_TRY(output.check_rows_like(*input.tensor, channels));
  const Rows rows = rows_of(out);
  QUANTERN_TRY(output.check_layout(rows.evenly_spaced() && rows.column_stride == 1,
                                   "rows must be dense and evenly spaced"));
  result = {.values = rows.matrix<uint16_t>(),
            .dtype = may_be_wide ? input.tensor->dtype : out.dtype,
            .tokens = rows.count,
            .channels = rows.width,
            .vectorizable = rows.vectorizable(),
            .wide = out.dtype == DType::kFloat32};
  if (bias) {
    const Argument argument{"bias", &*bias};
    QUANTERN_TRY(argument.check({result.dtype}));
    QUANTERN_TRY(argument.check_shape({channels}));
    result.bias = rows_of(*bias).matrix<const uint16_t>();
  }
  return {};
}

Status check_vector_output(const TensorView& out, const TensorView& like, int64_t width,
                           std::initializer_list<DType> dtypes, Rows& rows) {
  const Argument output{"out", &out};
  QUANTERN_TRY(output.check(dtypes));
  QUANTERN_TRY(output.check_rows_like(like, width));
  rows = rows_of(out);
  return output.check_layout(rows.evenly_spaced() && rows.dense_for(out.device),
                             "rows must be dense and evenly spaced, and 16-byte aligned on a GPU");
}

Status check_workspace(const Workspace& workspace, int64_t needed_bytes, Arguments inputs,
                       const TensorView& out) {
  const auto address = reinterpret_cast<uintptr_t>(workspace.data);
  if (workspace.bytes < needed_bytes || address == 0 || address % 16 != 0) {
    return invalid_argument("workspace has ", workspace.bytes, " bytes at address ", workspace.data,
                            ", expected ", needed_bytes, " bytes aligned to 16");
  }
  const TensorView used = contiguous_view(workspace.data, DType::kUInt8, {needed_bytes});
  QUANTERN_TRY(check_apart({"workspace", &used}, inputs));
  return check_apart({"workspace", &used}, std::array{Argument{"out", &out}});
}

}  // namespace quantern
