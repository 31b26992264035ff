#include <array>

#include "moe/backends.h"
#include "runtime/checks.h"

namespace quantern {
namespace {

Status check_groups(const TopK& call, int64_t experts) {
  if (experts < 1 || experts > kMaxExperts)
    return invalid_argument("logits has ", experts, " experts, expected 1 to ", kMaxExperts);
  if (call.groups < 1 || call.groups > kMaxChoices || experts % call.groups != 0) {
    return invalid_argument("groups is ", call.groups, ", expected a divisor of the ", experts,
                            " experts, up to ", kMaxChoices);
  }
  if (call.top_groups < 1 || call.top_groups > call.groups) {
    return invalid_argument("top_groups is ", call.top_groups, ", expected 1 to ", call.groups);
  }
  return {};
}

}  // namespace

Status run(const TopK& call) {
  const Argument logits{"logits", &call.logits};
  const Argument bias = optional_argument("bias", call.bias);
  const Argument weights{"weights", &call.weights};
  const Argument ids{"ids", &call.ids};
  QUANTERN_TRY(logits.check(kFloats));
  const int64_t experts = call.logits.shape[call.logits.rank - 1];
  QUANTERN_TRY(check_groups(call, experts));
  if (call.bias) {
    QUANTERN_TRY(bias.check(kFloats));
    QUANTERN_TRY(bias.check_shape({experts}));
  }
  QUANTERN_TRY(ids.check({DType::kInt32}));
  QUANTERN_TRY(weights.check({DType::kFloat32}));
  const int64_t top_k = call.ids.shape[call.ids.rank - 1];
  const int64_t most = std::min<int64_t>(experts / call.groups * call.top_groups, kMaxChoices);
  if (top_k < 1 || top_k > most)
    return invalid_argument("top_k is ", top_k, ", expected 1 to ", most);
  QUANTERN_TRY(ids.check_rows_like(call.logits, top_k));
  QUANTERN_TRY(weights.check_rows_like(call.logits, top_k));
  QUANTERN_TRY(check_placement(std::array{logits, bias}, std::array{weights, ids}));
  if (is_empty(call.ids)) return {};

  const TopKProblem problem{.logits = rows_of(call.logits),
                            .bias = call.bias ? rows_of(*call.bias) : Rows{},
                            .weights = rows_of(call.weights),
                            .ids = rows_of(call.ids),
                            .scoring = call.scoring,
                            .groups = static_cast<int>(call.groups),
                            .top_groups = static_cast<int>(call.top_groups),
                            .group_size = static_cast<int>(experts / call.groups),
                            .renormalize = call.renormalize,
                            .scale = call.scale};
  if constexpr (kBuiltWithCuda) {
    if (call.ids.device.is_cuda()) return launch_top_k(problem, call.ids.device, call.launch);
  }
  top_k_on_cpu(problem);
  return {};
}

}  // namespace quantern
