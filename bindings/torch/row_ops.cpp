// The row ops of torch.ops.quantern. python/quantern/_outputs.py mirrors what they allocate.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <optional>
#include <tuple>
#include <vector>

#include "ops.h"
#include "options.h"
#include "quantern/row_op.h"

namespace quantern::binding {
namespace {

Prologue prologue_of(const OptionalTensor& second, const OptionalTensor& operand,
                     std::optional<double> constant, std::optional<int64_t> block_size,
                     int64_t flags) {
  if (has(flags, kRmsNorm)) {
    return RmsNorm{.weight = input_view("weight", operand),
                   .eps = static_cast<float>(constant.value_or(0)),
                   .residual = input_view("residual", second),
                   .unit_offset = has(flags, kUnitOffset),
                   .round_once = has(flags, kRoundOnce)};
  }
  if (has(flags, kHadamard)) return Hadamard{block_size, constant};
  if (!has(flags, kSiluMul | kGeluMul | kGeluTanhMul)) return {};
  const Activation gelu = has(flags, kGeluTanhMul) ? Activation::kGeluTanh : Activation::kGelu;
  return GatedActivation{has(flags, kSiluMul) ? Activation::kSilu : gelu,
                         input_view("counts", operand), input_view("up", second)};
}

/// Without the tensors that it writes.
std::optional<Quantizer> quantizer_of(const OptionalTensor& given,
                                      const OptionalTensor& given_zero_points, GroupShape group,
                                      int64_t offset, int64_t flags) {
  if (!has(flags, kFp8Codes | kInt8Codes)) return std::nullopt;
  Quantizer quantizer{.result = {.group = group, .offset = offset},
                      .static_scales = has(flags, kStaticScales),
                      .power_of_two_scales = has(flags, kPowerOfTwoScales)};
  if (quantizer.static_scales) {
    quantizer.result.scales = scale_view("scales", given).value_or(TensorView{});
    quantizer.result.zero_points = scale_view("zero_points", given_zero_points);
  } else {
    quantizer.scale_ub = scale_view("scale_ub", given);
  }
  return quantizer;
}

/// Leaves a bad size for the core to report.
int64_t groups_of(int64_t extent, int64_t size) {
  if (size == GroupShape::kWhole) return 1;
  return size > 0 && extent > 0 ? (extent - 1) / size + 1 : 0;
}

/// A column-major layout runs over all leading dimensions, or with counts over each expert's rows.
TensorView grid_like(const TensorView& codes, int64_t width, DType dtype, GroupShape group,
                     bool per_expert, int64_t flags) {
  if (group == kPerTensor) return contiguous_view(nullptr, dtype, {1}, codes.device);
  if (group.rows != 1) {
    return contiguous_view(nullptr, dtype, {groups_of(codes.shape[0], group.rows), width},
                           codes.device);
  }
  if (!has(flags, kColumnMajorScales)) return rows_like(codes, width, dtype);
  TensorView grid = rows_like(codes, 1, dtype);
  const int64_t rows =
      per_expert ? grid.strides[0] : std::max<int64_t>(grid.shape[0], 1) * grid.strides[0];
  const int64_t pitch = has(flags, kPaddedScales) ? 4 * groups_of(rows, 4) : rows;
  grid.shape[grid.rank - 1] = width;
  grid.strides[grid.rank - 1] = pitch;
  if (per_expert) grid.strides[0] = pitch * std::max<int64_t>(width, 1);
  return grid;
}

std::vector<Tensor> allocate_outputs(RowOp& call, int64_t flags) {
  const auto* gate = std::get_if<GatedActivation>(&call.prologue);
  const int64_t width = call.x.shape[call.x.rank - 1] / (gate != nullptr && !gate->up ? 2 : 1);
  std::vector<Tensor> outputs;
  outputs.reserve(3);
  const auto add = [&](TensorView view) {
    outputs.push_back(allocate(view));
    return view;
  };
  if (call.quantizer) {
    call.quantizer->result.codes =
        add(rows_like(call.x, width, has(flags, kInt8Codes) ? DType::kInt8 : DType::kFloat8E4M3));
  }
  if (call.quantizer && !call.quantizer->static_scales) {
    QuantizedTensor& result = call.quantizer->result;
    const int64_t groups =
        groups_of(std::clamp<int64_t>(result.offset, 0, 128) + width, result.group.columns);
    const bool per_expert = gate != nullptr && gate->counts && call.x.rank == 3;
    const auto add_grid = [&](int64_t columns, DType dtype) {
      return add(grid_like(result.codes, columns, dtype, result.group, per_expert, flags));
    };
    result.scales = has(flags, kPackedScales) ? add_grid(groups_of(groups, 4), DType::kInt32)
                                              : add_grid(groups, DType::kFloat32);
    if (has(flags, kZeroPoints)) result.zero_points = add_grid(groups, DType::kInt32);
  }
  if (!call.quantizer || has(flags, kKeepValues))
    call.out = add(rows_like(call.x, width, call.x.dtype));
  if (auto* norm = std::get_if<RmsNorm>(&call.prologue); norm != nullptr && norm->residual) {
    norm->sum = add(rows_like(call.x, width, call.x.dtype));
  }
  return outputs;
}

void run_on_device(RowOp& call, int64_t flags) {
  const DeviceScope scope(call.x.device);
  call.launch = launch_of(scope, flags);
  raise_on_failure(run(call));
}

RowOp call_of(const Tensor& x, const OptionalTensor& second, const OptionalTensor& operand,
              std::optional<double> constant, std::optional<int64_t> block_size,
              const OptionalTensor& given, const OptionalTensor& given_zero_points,
              int64_t group_rows, int64_t group_columns, int64_t offset, int64_t flags) {
  return {.x = input_view("x", x),
          .prologue = prologue_of(second, operand, constant, block_size, flags),
          .quantizer =
              quantizer_of(given, given_zero_points, {group_rows, group_columns}, offset, flags)};
}

void set_residual(RowOp& call, const std::optional<TensorView>& residual) {
  if (auto* norm = std::get_if<RmsNorm>(&call.prologue)) norm->residual = residual;
}

/// The three forms of the op, which end in the arguments of call_of. What they write is viewed
/// first: that may move a copy-on-write tensor, which may be x too.
template <class... Arguments>
struct RowOpForms {
  static int64_t flags_of(Arguments... arguments) {
    return std::get<sizeof...(Arguments) - 1>(std::tie(arguments...));
  }

  static std::vector<Tensor> allocating(Arguments... arguments) {
    RowOp call = call_of(arguments...);
    std::vector<Tensor> outputs = allocate_outputs(call, flags_of(arguments...));
    run_on_device(call, flags_of(arguments...));
    return outputs;
  }

  /// torch.compile cannot trace an op that mutates a tensor and returns a list, so empty tensors
  /// make up three.
  static std::tuple<Tensor, Tensor, Tensor> with_residual(const Tensor& residual,
                                                          Arguments... arguments) {
    const TensorView sum = output_view("residual", residual);
    RowOp call = call_of(arguments...);
    std::vector<Tensor> outputs = allocate_outputs(call, flags_of(arguments...));
    set_residual(call, sum);
    run_on_device(call, flags_of(arguments...));
    TensorView nothing = contiguous_view(nullptr, DType::kFloat32, {0}, call.x.device);
    while (outputs.size() < 3) outputs.push_back(allocate(nothing));
    return {outputs[0], outputs[1], outputs[2]};
  }

  static void into(const Tensor& out, const OptionalTensor& scales,
                   const OptionalTensor& zero_points, const OptionalTensor& residual,
                   Arguments... arguments) {
    const TensorView first = output_view("out", out);
    const std::optional<TensorView> sum = output_view("residual", residual);
    RowOp call = call_of(arguments...);
    set_residual(call, sum);
    if (!call.quantizer) {
      call.out = first;
    } else {
      QuantizedTensor& result = call.quantizer->result;
      result.codes = first;
      if (!call.quantizer->static_scales) {
        result.scales = output_view("scales", scales).value_or(TensorView{});
        result.zero_points = output_view("zero_points", zero_points);
      }
    }
    run_on_device(call, flags_of(arguments...));
  }
};

template <class... Arguments>
RowOpForms<Arguments...> forms_of(RowOp (*make_call)(Arguments...));
using Forms = decltype(forms_of(call_of));

Tensor dequantize_op(const Tensor& codes, const Tensor& scales, const OptionalTensor& zero_points,
                     int64_t group_rows, int64_t group_columns, int64_t offset, int64_t flags) {
  const QuantizedTensor tensor{input_view("codes", codes),
                               scale_view("scales", scales),
                               scale_view("zero_points", zero_points),
                               {group_rows, group_columns},
                               offset};
  TensorView values =
      rows_like(tensor.codes, tensor.codes.shape[tensor.codes.rank - 1], output_dtype(flags));
  Tensor out = allocate(values);
  const DeviceScope scope(values.device);
  raise_on_failure(dequantize(tensor, values, launch_of(scope, flags)));
  return out;
}

}  // namespace

RowOpFunction* const row_op = &Forms::allocating;

#define QUANTERN_ROW_OP_ARGUMENTS                                                               \
  "Tensor x, Tensor? second, Tensor? operand, float? constant, int? block_size, Tensor? given," \
  " Tensor? given_zero_points, int group_rows, int group_columns, int offset, int flags"

STABLE_TORCH_LIBRARY_FRAGMENT(quantern, m) {
  m.def("row_op(" QUANTERN_ROW_OP_ARGUMENTS ") -> Tensor[]");
  m.def("row_op_residual(Tensor(a!) residual, " QUANTERN_ROW_OP_ARGUMENTS
        ") -> (Tensor, Tensor, Tensor)");
  m.def(
      "row_op_out(Tensor(a!) out, Tensor(b!)? scales, Tensor(c!)? zero_points,"
      " Tensor(d!)? residual, " QUANTERN_ROW_OP_ARGUMENTS ") -> ()");
  m.def(
      "dequantize(Tensor codes, Tensor scales, Tensor? zero_points, int group_rows,"
      " int group_columns, int offset, int flags) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(quantern, CompositeExplicitAutograd, m) {
  m.impl("row_op", TORCH_BOX(&Forms::allocating));
  m.impl("row_op_residual", TORCH_BOX(&Forms::with_residual));
  m.impl("row_op_out", TORCH_BOX(&Forms::into));
  m.impl("dequantize", TORCH_BOX(&dequantize_op));
}

}  // namespace quantern::binding
