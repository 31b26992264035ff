// The block-FP8 GEMMs of torch.ops.quantern. python/quantern/_library.py has their fake-tensor
// rules.
#include "quantern/block_fp8.h"

#include <torch/csrc/stable/library.h>

#include <optional>

#include "gemm_call.h"
#include "ops.h"

namespace quantern::binding {
namespace {

BlockFp8Weight weight_of(const Tensor& codes, const Tensor& scales,
                         const std::optional<Tensor>& bias, int64_t n_offset, int64_t k_offset) {
  return {input_view("weight", codes), input_view("weight_scale", scales), input_view("bias", bias),
          n_offset, k_offset};
}

Tensor gemm_op(const Tensor& a, const Tensor& a_scale, const Tensor& weight,
               const Tensor& weight_scale, const std::optional<Tensor>& bias, int64_t n_offset,
               int64_t k_offset, int64_t flags) {
  BlockFp8Gemm call{input_view("a", a), input_view("a_scale", a_scale),
                    weight_of(weight, weight_scale, bias, n_offset, k_offset)};
  if (has(flags, kTransposedWeight)) {
    transpose(call.weight.codes);
    transpose(call.weight.scales);
  }
  return run_into_new_tensor(call, call.a, call.weight.codes.shape[0], output_dtype(flags), flags);
}

void gemm_out_op(const Tensor& out, const Tensor& a, const Tensor& a_scale, const Tensor& weight,
                 const Tensor& weight_scale, const std::optional<Tensor>& bias, int64_t n_offset,
                 int64_t k_offset, int64_t flags) {
  BlockFp8Gemm call{input_view("a", a), input_view("a_scale", a_scale),
                    weight_of(weight, weight_scale, bias, n_offset, k_offset),
                    output_view("out", out)};
  run_with_workspace(call, flags);
}

Tensor linear_op(const Tensor& x, const Tensor& weight, const Tensor& weight_scale,
                 const std::optional<Tensor>& bias, int64_t n_offset, int64_t k_offset,
                 int64_t flags) {
  BlockFp8Linear call{.x = input_view("x", x),
                      .weight = weight_of(weight, weight_scale, bias, n_offset, k_offset),
                      .power_of_two_scales = has(flags, kPowerOfTwoScales)};
  return run_into_new_tensor(call, call.x, call.weight.codes.shape[0], call.x.dtype, flags);
}

void linear_out_op(const Tensor& out, const Tensor& x, const Tensor& weight,
                   const Tensor& weight_scale, const std::optional<Tensor>& bias, int64_t n_offset,
                   int64_t k_offset, int64_t flags) {
  BlockFp8Linear call{input_view("x", x), weight_of(weight, weight_scale, bias, n_offset, k_offset),
                      output_view("out", out), has(flags, kPowerOfTwoScales)};
  run_with_workspace(call, flags);
}

}  // namespace

GemmFunction* const block_fp8_gemm = &gemm_op;
LinearFunction* const block_fp8_linear = &linear_op;

STABLE_TORCH_LIBRARY_FRAGMENT(quantern, m) {
  m.def(
      "block_fp8_gemm(Tensor a, Tensor a_scale, Tensor weight, Tensor weight_scale, Tensor? bias,"
      " int n_offset, int k_offset, int flags) -> Tensor");
  m.def(
      "block_fp8_gemm_out(Tensor(a!) out, Tensor a, Tensor a_scale, Tensor weight,"
      " Tensor weight_scale, Tensor? bias, int n_offset, int k_offset, int flags) -> ()");
  m.def(
      "block_fp8_linear(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, int n_offset,"
      " int k_offset, int flags) -> Tensor");
  m.def(
      "block_fp8_linear_out(Tensor(a!) out, Tensor x, Tensor weight, Tensor weight_scale,"
      " Tensor? bias, int n_offset, int k_offset, int flags) -> ()");
}

// One registration for all backends: the core dispatches on the device.
STABLE_TORCH_LIBRARY_IMPL(quantern, CompositeExplicitAutograd, m) {
  m.impl("block_fp8_gemm", TORCH_BOX(&gemm_op));
  m.impl("block_fp8_gemm_out", TORCH_BOX(&gemm_out_op));
  m.impl("block_fp8_linear", TORCH_BOX(&linear_op));
  m.impl("block_fp8_linear_out", TORCH_BOX(&linear_out_op));
}

}  // namespace quantern::binding
