// The expert ops of torch.ops.quantern. python/quantern/_library.py has their fake-tensor rules.
#include "quantern/moe.h"

#include <torch/csrc/stable/library.h>

#include <stdexcept>
#include <string>
#include <tuple>

#include "gemm_call.h"
#include "ops.h"
#include "weight_format.h"

namespace quantern::binding {
namespace {

std::tuple<Tensor, Tensor> top_k_op(const Tensor& logits, const OptionalTensor& bias, int64_t top_k,
                                    int64_t groups, int64_t top_groups, double scale,
                                    int64_t flags) {
  if (top_k < 1 || top_k > kMaxChoices) {  // Before it sizes the outputs.
    throw std::runtime_error("top_k is " + std::to_string(top_k) + ", expected 1 to " +
                             std::to_string(kMaxChoices));
  }
  TopK call{.logits = input_view("logits", logits),
            .scoring = has(flags, kSigmoid) ? Scoring::kSigmoid : Scoring::kSoftmax,
            .bias = input_view("bias", bias),
            .groups = groups,
            .top_groups = top_groups,
            .renormalize = has(flags, kRenormalize),
            .scale = static_cast<float>(scale)};
  call.weights = rows_like(call.logits, top_k, DType::kFloat32);
  call.ids = rows_like(call.logits, top_k, DType::kInt32);
  std::tuple results{allocate(call.weights), allocate(call.ids)};
  const DeviceScope scope(call.logits.device);
  call.launch = launch_of(scope, flags);
  raise_on_failure(run(call));
  return results;
}

void grouped_gemm_op(const Tensor& out, const Tensor& a, const Tensor& a_scale,
                     const Tensor& weight, const Tensor& weight_scale, const Tensor& groups,
                     int64_t expected_rows, int64_t flags) {
  const bool masked = has(flags, kMasked);
  GroupedGemm call{masked ? GroupedGemm::Form::kMasked : GroupedGemm::Form::kContiguous,
                   input_view("a", a),
                   input_view("a_scale", a_scale),
                   {input_view("weight", weight), input_view("weight_scale", weight_scale)},
                   input_view(masked ? "masked_m" : "expert_ids", groups),
                   expected_rows,
                   output_view("out", out)};
  run_with_workspace(call, flags);
}

/// `format` holds the offset of FP8 experts, or the two weight formats of packed ones, which have
/// no scales.
Moe moe_of(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& gate_up,
           const OptionalTensor& gate_up_scale, const Tensor& down,
           const OptionalTensor& down_scale, const OptionalTensor& expert_map,
           int64_t shared_experts, const std::vector<int64_t>& format, int64_t flags) {
  Moe call{.x = input_view("x", x),
           .ids = input_view("topk_ids", ids),
           .weights = input_view("topk_weights", weights),
           .expert_map = input_view("expert_map", expert_map),
           .shared_experts = shared_experts,
           .power_of_two_scales = has(flags, kPowerOfTwoScales)};
  if (gate_up_scale && down_scale && format.size() == 1) {
    call.gate_up =
        Fp8Experts{input_view("gate_up", gate_up), input_view("gate_up_scale", *gate_up_scale)};
    call.down = Fp8Experts{input_view("down", down), input_view("down_scale", *down_scale)};
    call.intermediate_offset = format[0];
  } else if (!gate_up_scale && !down_scale && format.size() == 8) {
    call.gate_up = PackedExperts{format_of(format[0], format[1], format[2], format[3]),
                                 input_view("gate_up", gate_up)};
    call.down = PackedExperts{format_of(format[4], format[5], format[6], format[7]),
                              input_view("down", down)};
  } else {
    throw std::runtime_error(
        "gate_up_scale or down_scale is missing, expected both for FP8 experts");
  }
  return call;
}

Tensor moe_op(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& gate_up,
              const OptionalTensor& gate_up_scale, const Tensor& down,
              const OptionalTensor& down_scale, const OptionalTensor& expert_map,
              int64_t shared_experts, const std::vector<int64_t>& format, int64_t flags) {
  Moe call = moe_of(x, ids, weights, gate_up, gate_up_scale, down, down_scale, expert_map,
                    shared_experts, format, flags);
  return run_into_new_tensor(call, call.x, call.x.shape[call.x.rank - 1], call.x.dtype, flags);
}

void moe_out_op(const Tensor& out, const Tensor& x, const Tensor& ids, const Tensor& weights,
                const Tensor& gate_up, const OptionalTensor& gate_up_scale, const Tensor& down,
                const OptionalTensor& down_scale, const OptionalTensor& expert_map,
                int64_t shared_experts, const std::vector<int64_t>& format, int64_t flags) {
  Moe call = moe_of(x, ids, weights, gate_up, gate_up_scale, down, down_scale, expert_map,
                    shared_experts, format, flags);
  call.out = output_view("out", out);
  run_with_workspace(call, flags);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(quantern, m) {
  m.def(
      "top_k(Tensor logits, Tensor? bias, int top_k, int groups, int top_groups, float scale,"
      " int flags) -> (Tensor, Tensor)");
  m.def(
      "grouped_gemm_out(Tensor(a!) out, Tensor a, Tensor a_scale, Tensor weight,"
      " Tensor weight_scale, Tensor groups, int expected_rows, int flags) -> ()");
  const std::string arguments =
      "Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor gate_up, Tensor? gate_up_scale,"
      " Tensor down, Tensor? down_scale, Tensor? expert_map, int shared_experts, int[] format,"
      " int flags";
  m.def(("moe(" + arguments + ") -> Tensor").c_str());
  m.def(("moe_out(Tensor(a!) out, " + arguments + ") -> ()").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(quantern, CompositeExplicitAutograd, m) {
  m.impl("top_k", TORCH_BOX(&top_k_op));
  m.impl("grouped_gemm_out", TORCH_BOX(&grouped_gemm_op));
  m.impl("moe", TORCH_BOX(&moe_op));
  m.impl("moe_out", TORCH_BOX(&moe_out_op));
}

}  // namespace quantern::binding
