// torch.ops.quantern. python/quantern/_library.py has the matching fake-tensor rules and flags.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <tuple>

#include "quantern/block_fp8.h"
#include "quantern/quantize.h"
#include "tensors.h"

namespace quantern::binding {
namespace {

/// Options share one integer, since every argument adds to the cost of an eager call.
enum Flag : int64_t {
  kPowerOfTwoScales = 1,
  kBatchInvariant = 2,
  kEarlyWeights = 4,
  kEarlySuccessor = 8,
  kFloat16Output = 16,
};

enum ScaleLayout : int64_t { kRowMajor, kColumnMajor, kPaddedColumnMajor };

bool has(int64_t flags, Flag flag) { return (flags & flag) != 0; }

Launch launch_of(const DeviceScope& scope, int64_t flags) {
  return {scope.stream(), {has(flags, kEarlyWeights), has(flags, kEarlySuccessor)}};
}

/// Leaves a bad divisor for the core to report.
int64_t groups_of(int64_t extent, int64_t group_size) {
  return group_size > 0 && extent > 0 ? (extent + group_size - 1) / group_size : 0;
}

// ------------------------------------------------------------------------------------ quantizers

void quantize_groups(const TensorView& x, const TensorView& codes, const TensorView& scales,
                     int64_t group_size, int64_t offset, int64_t flags) {
  const DeviceScope scope(x.device);
  raise_on_failure(quantize_group_fp8(x, codes, scales,
                                      {group_size, has(flags, kPowerOfTwoScales), offset},
                                      launch_of(scope, flags)));
}

TensorView scales_like(const TensorView& x, int64_t groups, int64_t layout) {
  if (layout == kRowMajor) return rows_like(x, groups, DType::kFloat32);
  TensorView scales = rows_like(x, 1, DType::kFloat32);
  const int64_t rows = std::max<int64_t>(scales.shape[0], 1) * scales.strides[0];
  scales.shape[x.rank - 1] = groups;
  scales.strides[x.rank - 1] = layout == kPaddedColumnMajor ? 4 * groups_of(rows, 4) : rows;
  return scales;
}

std::tuple<Tensor, Tensor> quantize_group_op(const Tensor& x, int64_t group_size, int64_t layout,
                                             int64_t offset, int64_t flags) {
  const TensorView input = input_view("x", x);
  const int64_t width = input.shape[input.rank - 1];
  const int64_t lead = std::clamp<int64_t>(offset, 0, 128);
  TensorView codes = rows_like(input, width, DType::kFloat8E4M3);
  TensorView scales = scales_like(input, groups_of(lead + width, group_size), layout);
  std::tuple outputs{allocate(codes), allocate(scales)};
  quantize_groups(input, codes, scales, group_size, offset, flags);
  return outputs;
}

void quantize_group_out_op(const Tensor& codes, const Tensor& scales, const Tensor& x,
                           int64_t group_size, int64_t offset, int64_t flags) {
  quantize_groups(input_view("x", x), output_view("codes", codes), output_view("scales", scales),
                  group_size, offset, flags);
}

std::tuple<Tensor, Tensor> quantize_block_op(const Tensor& weight, int64_t flags) {
  const TensorView input = input_view("weight", weight);
  const int64_t width = input.shape[input.rank - 1];
  TensorView codes = rows_like(input, width, DType::kFloat8E4M3);
  TensorView scales =
      contiguous_view(nullptr, DType::kFloat32,
                      {groups_of(input.shape[0], 128), groups_of(width, 128)}, input.device);
  std::tuple outputs{allocate(codes), allocate(scales)};
  const DeviceScope scope(input.device);
  raise_on_failure(
      quantize_block_fp8(input, codes, scales, has(flags, kPowerOfTwoScales), scope.stream()));
  return outputs;
}

// ------------------------------------------------------------------------------------- block FP8

BlockFp8Weight weight_of(const Tensor& codes, const Tensor& scales,
                         const std::optional<Tensor>& bias, int64_t n_offset, int64_t k_offset) {
  return {input_view("weight", codes), input_view("weight_scale", scales),
          bias ? std::optional(input_view("bias", *bias)) : std::nullopt, n_offset, k_offset};
}

/// The workspace goes back to torch's allocator at once, which reuses it in stream order.
template <class Call>
void run_with_workspace(Call& call, Device device, int64_t flags) {
  const DeviceScope scope(device);
  call.options = {has(flags, kBatchInvariant), launch_of(scope, flags)};
  std::optional<Tensor> owner;
  raise_on_failure(run(call, [&owner, device](int64_t bytes) {
    TensorView scratch = contiguous_view(nullptr, DType::kUInt8, {bytes}, device);
    owner = allocate(scratch);
    return Workspace{scratch.data, bytes};
  }));
}

Tensor gemm_op(const Tensor& a, const Tensor& a_scale, const Tensor& weight,
               const Tensor& weight_scale, const std::optional<Tensor>& bias, int64_t n_offset,
               int64_t k_offset, int64_t flags) {
  BlockFp8Gemm call{input_view("a", a), input_view("a_scale", a_scale),
                    weight_of(weight, weight_scale, bias, n_offset, k_offset)};
  call.out = rows_like(call.a, call.weight.codes.shape[0],
                       has(flags, kFloat16Output) ? DType::kFloat16 : DType::kBFloat16);
  Tensor out = allocate(call.out);
  run_with_workspace(call, call.a.device, flags);
  return out;
}

void gemm_out_op(const Tensor& out, const Tensor& a, const Tensor& a_scale, const Tensor& weight,
                 const Tensor& weight_scale, const std::optional<Tensor>& bias, int64_t n_offset,
                 int64_t k_offset, int64_t flags) {
  BlockFp8Gemm call{input_view("a", a), input_view("a_scale", a_scale),
                    weight_of(weight, weight_scale, bias, n_offset, k_offset),
                    output_view("out", out)};
  run_with_workspace(call, call.a.device, flags);
}

Tensor linear_op(const Tensor& x, const Tensor& weight, const Tensor& weight_scale,
                 const std::optional<Tensor>& bias, int64_t n_offset, int64_t k_offset,
                 int64_t flags) {
  BlockFp8Linear call{.x = input_view("x", x),
                      .weight = weight_of(weight, weight_scale, bias, n_offset, k_offset),
                      .power_of_two_scales = has(flags, kPowerOfTwoScales)};
  call.out = rows_like(call.x, call.weight.codes.shape[0], call.x.dtype);
  Tensor out = allocate(call.out);
  run_with_workspace(call, call.x.device, flags);
  return out;
}

void linear_out_op(const Tensor& out, const Tensor& x, const Tensor& weight,
                   const Tensor& weight_scale, const std::optional<Tensor>& bias, int64_t n_offset,
                   int64_t k_offset, int64_t flags) {
  BlockFp8Linear call{input_view("x", x), weight_of(weight, weight_scale, bias, n_offset, k_offset),
                      output_view("out", out), has(flags, kPowerOfTwoScales)};
  run_with_workspace(call, call.x.device, flags);
}

}  // namespace

STABLE_TORCH_LIBRARY(quantern, m) {
  m.def(
      "quantize_group_fp8(Tensor x, int group_size, int scale_layout, int offset, int flags)"
      " -> (Tensor, Tensor)");
  m.def(
      "quantize_group_fp8_out(Tensor(a!) codes, Tensor(b!) scales, Tensor x, int group_size,"
      " int offset, int flags) -> ()");
  m.def("quantize_block_fp8(Tensor weight, int flags) -> (Tensor, Tensor)");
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
  m.impl("quantize_group_fp8", TORCH_BOX(&quantize_group_op));
  m.impl("quantize_group_fp8_out", TORCH_BOX(&quantize_group_out_op));
  m.impl("quantize_block_fp8", TORCH_BOX(&quantize_block_op));
  m.impl("block_fp8_gemm", TORCH_BOX(&gemm_op));
  m.impl("block_fp8_gemm_out", TORCH_BOX(&gemm_out_op));
  m.impl("block_fp8_linear", TORCH_BOX(&linear_op));
  m.impl("block_fp8_linear_out", TORCH_BOX(&linear_out_op));
}

}  // namespace quantern::binding
