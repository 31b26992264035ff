// The attention step of torch.ops.quantern. python/quantern/_library.py has its fake-tensor rule.
#include "quantern/attention.h"

#include <torch/csrc/stable/library.h>

#include "ops.h"
#include "options.h"

namespace quantern::binding {
namespace {

void step_op(const Tensor& out, const Tensor& keys, const Tensor& values, const Tensor& q,
             const Tensor& k, const Tensor& v, const Tensor& cos, const Tensor& sin,
             const OptionalTensor& q_norm, const OptionalTensor& k_norm, const Tensor& lengths,
             double eps, double softmax_scale, int64_t flags) {
  AttentionStep call{.q = input_view("q", q),
                     .k = input_view("k", k),
                     .v = input_view("v", v),
                     .cos = input_view("cos", cos),
                     .sin = input_view("sin", sin),
                     .q_norm = input_view("q_norm", q_norm),
                     .k_norm = input_view("k_norm", k_norm),
                     .eps = static_cast<float>(eps),
                     .keys = output_view("keys", keys),
                     .values = output_view("values", values),
                     .lengths = input_view("lengths", lengths),
                     .softmax_scale = static_cast<float>(softmax_scale),
                     .out = output_view("out", out)};
  const DeviceScope scope(call.q.device);
  call.options = {has(flags, kBatchInvariant), launch_of(scope, flags)};
  raise_on_failure(run(call));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(quantern, m) {
  m.def(
      "attention_step(Tensor(a!) out, Tensor(b!) keys, Tensor(c!) values, Tensor q, Tensor k,"
      " Tensor v, Tensor cos, Tensor sin, Tensor? q_norm, Tensor? k_norm, Tensor lengths,"
      " float eps, float softmax_scale, int flags) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(quantern, CompositeExplicitAutograd, m) {
  m.impl("attention_step", TORCH_BOX(&step_op));
}

}  // namespace quantern::binding
