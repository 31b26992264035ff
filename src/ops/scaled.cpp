#include "quantern/scaled.h"

#include "ops/direct_job.h"

namespace quantern {
namespace {

struct Job : DirectJob<TotalScales> {};

template <class T>
constexpr DType kFactorDType = std::is_same_v<T, float> ? DType::kFloat32 : DType::kInt32;

bool is_single(const TensorView& tensor) {
  const Rows rows = rows_of(tensor);
  return rows.count == 1 && rows.width == 1;
}

/// For an optional tensor of one value, or, unless `like` is null, of one for each row of that.
template <class T>
Status check_factors(const Argument& argument, const TensorView* like, Factors<T>& factors) {
  if (argument.tensor == nullptr) return {};
  const TensorView& tensor = *argument.tensor;
  QUANTERN_TRY(argument.check({kFactorDType<T>}));
  factors.data = static_cast<const T*>(tensor.data);
  if (is_single(tensor)) return {};
  if (like == nullptr) return argument.check_shape({1});
  if (tensor.rank == 1 && like->rank == 2) {
    factors.stride = tensor.strides[0];
    return argument.check_shape({like->shape[0]});
  }
  QUANTERN_TRY(argument.check_rows_like(*like, 1));
  const Rows rows = rows_of(tensor);
  factors.stride = rows.strides[0];
  return argument.check_layout(rows.evenly_spaced(), "rows must be evenly spaced");
}

Status check_weight(const ScaledWeight& weight, Job& job) {
  const Argument sums = optional_argument("weight_sums", weight.sums);
  job.inputs[3] = {"weight", &weight.codes};
  job.inputs[4] = {"weight_scale", &weight.scales};
  job.inputs[5] = sums;
  job.inputs[6] = optional_argument("bias", weight.bias);
  QUANTERN_TRY(job.check_weight(weight.codes, {DType::kFloat8E4M3, DType::kInt8}));
  const Rows& rows = job.problem.weights;
  if (rows.dtype == DType::kInt8 && rows.width > kMaxInt8Width) {
    return invalid_argument("weight has ", rows.width, " columns, expected at most ", kMaxInt8Width,
                            " of int8, whose sums fit 32 bits");
  }
  QUANTERN_TRY(check_factors(job.inputs[4], &weight.codes, job.problem.scales.channels));
  if (!weight.sums) return {};
  if (rows.dtype != DType::kInt8) {
    return invalid_argument("weight_sums is given with float8_e4m3fn codes, expected int8 codes");
  }
  QUANTERN_TRY(check_factors(sums, &weight.codes, job.problem.scales.weight_sums));
  return sums.check_shape({rows.count});
}

/// `job.inputs` has the input, its scales and its zero points. `like` is as for check_factors.
template <class Call>
Status check_tokens(const Call& call, const TensorView* like, Job& job) {
  const Argument& scales = job.inputs[1];
  const Argument& zero_points = job.inputs[2];
  QUANTERN_TRY(job.check_activations(job.inputs[0], call.weight.bias, call.out));
  QUANTERN_TRY(check_factors(scales, like, job.problem.scales.tokens));
  QUANTERN_TRY(check_factors(zero_points, like, job.problem.scales.zero_points));
  if (zero_points.tensor != nullptr && (scales.tensor == nullptr || !call.weight.sums)) {
    return invalid_argument(zero_points.name, " is given, expected ",
                            scales.tensor == nullptr ? scales.name : "weight_sums", " too");
  }
  if (call.weight.sums && scales.tensor != nullptr && zero_points.tensor == nullptr) {
    return invalid_argument("weight_sums is given, expected ", zero_points.name, " too");
  }
  return job.place_and_plan(call.out, call.options);
}

Status prepare(const ScaledGemm& call, Job& job) {
  job.inputs = {{{"a", &call.a},
                 {"a_scale", &call.a_scales},
                 optional_argument("a_zero_point", call.a_zero_points)}};
  QUANTERN_TRY(check_weight(call.weight, job));
  QUANTERN_TRY(job.inputs[0].check({call.weight.codes.dtype}));
  return check_tokens(call, &call.a, job);
}

Status prepare(const ScaledLinear& call, Job& job) {
  job.inputs = {{{"x", &call.x},
                 optional_argument("input_scale", call.input_scale),
                 optional_argument("input_zero_point", call.input_zero_point)}};
  QUANTERN_TRY(job.inputs[0].check({DType::kBFloat16, DType::kFloat16}));
  QUANTERN_TRY((Argument{"out", &call.out}.check({call.x.dtype})));
  QUANTERN_TRY(check_weight(call.weight, job));
  if (!call.input_scale)
    job.scale_bytes = int64_t{call.weight.sums ? 8 : 4} * rows_of(call.x).count;
  return check_tokens(call, nullptr, job);
}

Status prepare(const Linear& call, Job& job) {
  const Argument x{"x", &call.x};
  job.inputs = {{x, {"weight", &call.weight}, optional_argument("bias", call.bias)}};
  QUANTERN_TRY(x.check({DType::kBFloat16, DType::kFloat16}));
  QUANTERN_TRY(job.check_weight(call.weight, {call.x.dtype}));
  QUANTERN_TRY(job.check_activations(x, call.bias, call.out));
  return job.place_and_plan(call.out, call.options);
}

/// A quantizer takes the same view of the scales that it reads as of those that it writes.
template <class T>
Rows as_column(Factors<T> factors, int count) {
  return rows_of(contiguous_view(const_cast<T*>(factors.data), kFactorDType<T>, {count, 1}));
}

Status execute(Job& job, uint8_t* workspace, const Launch& launch) {
  TotalScales& scales = job.problem.scales;
  return job.run(workspace, launch, [&](RowProblem& quantizer, void* memory) {
    const bool is_static = scales.tokens.present();
    const bool shifted = scales.weight_sums.present();
    const int count = is_static ? 1 : quantizer.rows;
    if (!is_static) {
      scales.tokens = {static_cast<const float*>(memory), 1};
      if (shifted) scales.zero_points = {static_cast<const int32_t*>(memory) + count, 1};
    }
    quantizer.scaling = is_static ? Scaling::kStatic : Scaling::kToken;
    ScaleGrid& grid = quantizer.grid =
        make_grid(is_static ? kPerTensor : kPerToken, 0, quantizer.tensors.input);
    grid.scales = as_column(scales.tokens, count);
    if (job.problem.weights.dtype == DType::kInt8) grid.format = CodeFormat::kInt8;
    if (shifted) {
      grid.format = CodeFormat::kInt8WithZeroPoint;
      grid.zero_points = as_column(scales.zero_points, count);
    }
  });
}

}  // namespace

Status workspace_size(const ScaledGemm& call, int64_t& bytes) {
  return size_workspace<Job>(call, bytes);
}
Status workspace_size(const ScaledLinear& call, int64_t& bytes) {
  return size_workspace<Job>(call, bytes);
}
Status workspace_size(const Linear& call, int64_t& bytes) {
  return size_workspace<Job>(call, bytes);
}

Status run(const ScaledGemm& call, const WorkspaceAllocator& allocate) {
  return run_call<Job>(call, allocate);
}
Status run(const ScaledLinear& call, const WorkspaceAllocator& allocate) {
  return run_call<Job>(call, allocate);
}
Status run(const Linear& call, const WorkspaceAllocator& allocate) {
  return run_call<Job>(call, allocate);
}

}  // namespace quantern
