// The scaled and unquantized GEMMs of torch.ops.quantern. python/quantern/_library.py has their
// fake-tensor rules.
#include "quantern/scaled.h"

#include <torch/csrc/stable/library.h>

#include "gemm_call.h"
#include "ops.h"

namespace quantern::binding {
namespace {

ScaledWeight weight_of(const Tensor& codes, const Tensor& scales, const OptionalTensor& sums,
                       const OptionalTensor& bias) {
  return {input_view("weight", codes), scale_view("weight_scale", scales),
          input_view("weight_sums", sums), input_view("bias", bias)};
}

ScaledGemm gemm_call(const Tensor& a, const Tensor& scale, const OptionalTensor& zero_point,
                     const ScaledWeight& weight) {
  return {input_view("a", a), scale_view("a_scale", scale), scale_view("a_zero_point", zero_point),
          weight};
}

ScaledLinear linear_call(const Tensor& x, const OptionalTensor& scale,
                         const OptionalTensor& zero_point, const ScaledWeight& weight) {
  return {input_view("x", x), scale_view("input_scale", scale),
          scale_view("input_zero_point", zero_point), weight};
}

Tensor gemm_op(const Tensor& a, const Tensor& a_scale, const OptionalTensor& a_zero_point,
               const Tensor& weight, const Tensor& weight_scale, const OptionalTensor& weight_sums,
               const OptionalTensor& bias, int64_t flags) {
  ScaledGemm call =
      gemm_call(a, a_scale, a_zero_point, weight_of(weight, weight_scale, weight_sums, bias));
  if (has(flags, kTransposedWeight)) transpose(call.weight.codes);
  return run_into_new_tensor(call, call.a, call.weight.codes.shape[0], output_dtype(flags), flags);
}

void gemm_out_op(const Tensor& out, const Tensor& a, const Tensor& a_scale,
                 const OptionalTensor& a_zero_point, const Tensor& weight,
                 const Tensor& weight_scale, const OptionalTensor& weight_sums,
                 const OptionalTensor& bias, int64_t flags) {
  ScaledGemm call =
      gemm_call(a, a_scale, a_zero_point, weight_of(weight, weight_scale, weight_sums, bias));
  call.out = output_view("out", out);
  run_with_workspace(call, flags);
}

Tensor linear_op(const Tensor& x, const OptionalTensor& input_scale,
                 const OptionalTensor& input_zero_point, const Tensor& weight,
                 const Tensor& weight_scale, const OptionalTensor& weight_sums,
                 const OptionalTensor& bias, int64_t flags) {
  ScaledLinear call = linear_call(x, input_scale, input_zero_point,
                                  weight_of(weight, weight_scale, weight_sums, bias));
  return run_into_new_tensor(call, call.x, call.weight.codes.shape[0], call.x.dtype, flags);
}

void linear_out_op(const Tensor& out, const Tensor& x, const OptionalTensor& input_scale,
                   const OptionalTensor& input_zero_point, const Tensor& weight,
                   const Tensor& weight_scale, const OptionalTensor& weight_sums,
                   const OptionalTensor& bias, int64_t flags) {
  ScaledLinear call = linear_call(x, input_scale, input_zero_point,
                                  weight_of(weight, weight_scale, weight_sums, bias));
  call.out = output_view("out", out);
  run_with_workspace(call, flags);
}

Tensor unquantized_op(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                      int64_t flags) {
  Linear call{input_view("x", x), input_view("weight", weight), input_view("bias", bias)};
  const DType dtype = has(flags, kFloat32Output) ? DType::kFloat32 : call.x.dtype;
  return run_into_new_tensor(call, call.x, call.weight.shape[0], dtype, flags);
}

void unquantized_out_op(const Tensor& out, const Tensor& x, const Tensor& weight,
                        const OptionalTensor& bias, int64_t flags) {
  Linear call{input_view("x", x), input_view("weight", weight), input_view("bias", bias),
              output_view("out", out)};
  run_with_workspace(call, flags);
}

}  // namespace

ScaledGemmFunction* const scaled_gemm = &gemm_op;
ScaledLinearFunction* const scaled_linear = &linear_op;
UnquantizedFunction* const unquantized_linear = &unquantized_op;

#define QUANTERN_WEIGHT \
  "Tensor weight, Tensor weight_scale, Tensor? weight_sums, Tensor? bias, int flags"
#define QUANTERN_GEMM_ARGUMENTS "Tensor a, Tensor a_scale, Tensor? a_zero_point, " QUANTERN_WEIGHT
#define QUANTERN_LINEAR_ARGUMENTS \
  "Tensor x, Tensor? input_scale, Tensor? input_zero_point, " QUANTERN_WEIGHT

STABLE_TORCH_LIBRARY_FRAGMENT(quantern, m) {
  m.def("scaled_gemm(" QUANTERN_GEMM_ARGUMENTS ") -> Tensor");
  m.def("scaled_gemm_out(Tensor(a!) out, " QUANTERN_GEMM_ARGUMENTS ") -> ()");
  m.def("scaled_linear(" QUANTERN_LINEAR_ARGUMENTS ") -> Tensor");
  m.def("scaled_linear_out(Tensor(a!) out, " QUANTERN_LINEAR_ARGUMENTS ") -> ()");
  m.def("linear(Tensor x, Tensor weight, Tensor? bias, int flags) -> Tensor");
  m.def("linear_out(Tensor(a!) out, Tensor x, Tensor weight, Tensor? bias, int flags) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(quantern, CompositeExplicitAutograd, m) {
  m.impl("scaled_gemm", TORCH_BOX(&gemm_op));
  m.impl("scaled_gemm_out", TORCH_BOX(&gemm_out_op));
  m.impl("scaled_linear", TORCH_BOX(&linear_op));
  m.impl("scaled_linear_out", TORCH_BOX(&linear_out_op));
  m.impl("linear", TORCH_BOX(&unquantized_op));
  m.impl("linear_out", TORCH_BOX(&unquantized_out_op));
}

}  // namespace quantern::binding
