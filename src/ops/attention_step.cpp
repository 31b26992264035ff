#include <array>
#include <cmath>

#include "attention/backends.h"
#include "ops/gemm_call.h"
#include "quantern/attention.h"
#include "runtime/device.h"

namespace quantern {
namespace {

constexpr int kMaxQueryHeads = 1024;

Status check_sizes(const AttentionStep& call, AttentionProblem& problem) {
  const Argument q{"q", &call.q};
  const Argument keys{"keys", &call.keys};
  QUANTERN_TRY(q.check({DType::kBFloat16, DType::kFloat16}));
  QUANTERN_TRY(q.check_rank(3));
  QUANTERN_TRY(keys.check({call.q.dtype}));
  QUANTERN_TRY(keys.check_rank(4));
  const int64_t heads = call.q.shape[1];
  const int64_t width = call.q.shape[2];
  const int64_t cache_heads = call.keys.shape[1];
  if (width != kMaxHeadWidth && width != kMaxHeadWidth / 2)
    return invalid_argument("q has heads of ", width, " values, expected 64 or 128");
  if (heads < 1 || heads > kMaxQueryHeads)
    return invalid_argument("q has ", heads, " heads, expected 1 to ", kMaxQueryHeads);
  if (cache_heads < 1 || heads % cache_heads != 0)
    return invalid_argument("keys has ", cache_heads, " heads, expected a divisor of ", heads);
  if (call.q.shape[0] > kMaxWidth)
    return invalid_argument("q has ", call.q.shape[0], " sequences, expected at most 2^24");
  if (!(call.softmax_scale > 0) || std::isinf(call.softmax_scale)) {
    return invalid_argument("softmax_scale is ", call.softmax_scale,
                            ", expected a positive, finite number");
  }
  if (!(call.eps >= 0) || std::isinf(call.eps))
    return invalid_argument("eps is ", call.eps, ", expected a finite number that is not negative");
  problem = {.sequences = static_cast<int>(call.q.shape[0]),
             .cache_heads = static_cast<int>(cache_heads),
             .group = static_cast<int>(heads / cache_heads),
             .width = static_cast<int>(width),
             .capacity = static_cast<int>(call.keys.shape[2]),
             .dtype = call.q.dtype,
             .eps = call.eps,
             .softmax_scale = call.softmax_scale};
  return {};
}

Status check_heads(const Argument& argument, int count, const AttentionProblem& problem,
                   Heads& heads) {
  QUANTERN_TRY(argument.check({problem.dtype}));
  QUANTERN_TRY(argument.check_shape({problem.sequences, count, problem.width}));
  const TensorView& view = *argument.tensor;
  heads = {static_cast<const uint16_t*>(view.data),
           {view.strides[0], view.strides[1], view.strides[2]}};
  return {};
}

Status check_cache(const Argument& argument, const AttentionProblem& problem, HeadCache& cache) {
  QUANTERN_TRY(argument.check({problem.dtype}));
  QUANTERN_TRY(argument.check_shape(
      {problem.sequences, problem.cache_heads, problem.capacity, problem.width}));
  const TensorView& view = *argument.tensor;
  cache = {static_cast<uint16_t*>(view.data), {view.strides[0], view.strides[1], view.strides[2]}};
  return argument.check_layout(is_empty(view) || rows_of(view).dense_for(view.device),
                               "rows must be dense, and 16-byte aligned on a GPU");
}

Status check_floats(const Argument& argument, std::initializer_list<int64_t> shape, Rows& rows) {
  if (argument.tensor == nullptr) return {};
  QUANTERN_TRY(argument.check(kFloats));
  QUANTERN_TRY(argument.check_shape(shape));
  rows = rows_of(*argument.tensor);
  return {};
}

}  // namespace

Status run(const AttentionStep& call) {
  const std::array inputs{Argument{"q", &call.q},
                          Argument{"k", &call.k},
                          Argument{"v", &call.v},
                          Argument{"cos", &call.cos},
                          Argument{"sin", &call.sin},
                          optional_argument("q_norm", call.q_norm),
                          optional_argument("k_norm", call.k_norm),
                          Argument{"lengths", &call.lengths}};
  const std::array outputs{Argument{"keys", &call.keys}, Argument{"values", &call.values},
                           Argument{"out", &call.out}};
  const auto& [q, k, v, cos, sin, q_norm, k_norm, lengths] = inputs;
  AttentionProblem problem;
  QUANTERN_TRY(check_sizes(call, problem));
  QUANTERN_TRY(check_heads(q, problem.cache_heads * problem.group, problem, problem.q));
  QUANTERN_TRY(check_heads(k, problem.cache_heads, problem, problem.k));
  QUANTERN_TRY(check_heads(v, problem.cache_heads, problem, problem.v));
  QUANTERN_TRY(check_floats(cos, {problem.sequences, problem.width}, problem.cos));
  QUANTERN_TRY(check_floats(sin, {problem.sequences, problem.width}, problem.sin));
  QUANTERN_TRY(check_floats(q_norm, {problem.width}, problem.q_norm));
  QUANTERN_TRY(check_floats(k_norm, {problem.width}, problem.k_norm));
  QUANTERN_TRY(check_cache(outputs[0], problem, problem.keys));
  QUANTERN_TRY(check_cache(outputs[1], problem, problem.values));
  QUANTERN_TRY(lengths.check({DType::kInt32, DType::kInt64}));
  QUANTERN_TRY(lengths.check_shape({problem.sequences}));
  problem.lengths = rows_of(call.lengths).indices();
  Rows out;
  QUANTERN_TRY(check_vector_output(call.out, call.q, problem.width, {problem.dtype}, out));
  problem.out = out.matrix<uint16_t>();
  QUANTERN_TRY(check_placement(inputs, outputs));
  if (problem.sequences == 0) return {};
  if constexpr (kBuiltWithCuda) {
    if (call.q.device.is_cuda()) return launch_attention(problem, call.q.device, call.options);
  }
  attend_on_cpu(problem);
  return {};
}

}  // namespace quantern
