// The weight-only ops of torch.ops.quantern. python/quantern/_library.py has their fake-tensor
// rules.
#include "quantern/weight_only.h"

#include <torch/csrc/stable/library.h>

#include <stdexcept>
#include <string>

#include "gemm_call.h"
#include "ops.h"
#include "weight_format.h"

namespace quantern::binding {
namespace {

PackedWeight packed_of(const Tensor& packed, const OptionalTensor& order,
                       const WeightFormat& format) {
  PackedWeight weight{format, input_view("packed", packed), input_view("order", order)};
  std::array<int64_t, 2> shape{};
  raise_on_failure(packed_shape(format, shape));  // Before the format sizes any output.
  return weight;
}

Packing packing_of(int64_t number) {
  if (number < 0 || number > static_cast<int>(Packing::kAwq)) {
    throw std::runtime_error("packing is " + std::to_string(number) + ", expected 0 to 3");
  }
  return static_cast<Packing>(number);
}

int64_t packed_rows_op(int64_t channels, int64_t width, int64_t group_size, int64_t kind) {
  std::array<int64_t, 2> shape{};
  raise_on_failure(packed_shape(format_of(channels, width, group_size, kind), shape));
  return shape[0];
}

void pack_op(const Tensor& packed, const OptionalTensor& order, const Tensor& codes,
             int64_t packing, const Tensor& scales, const OptionalTensor& zero_points,
             int64_t zero_packing, int64_t zero_offset, int64_t channels, int64_t width,
             int64_t group_size, int64_t kind) {
  StoredWeight stored{{input_view("codes", codes), packing_of(packing)},
                      input_view("scales", scales)};
  if (zero_points) {
    stored.zero_points = {input_view("zero_points", *zero_points), packing_of(zero_packing),
                          static_cast<int>(zero_offset)};
  }
  const PackedWeight weight{format_of(channels, width, group_size, kind),
                            output_view("packed", packed), input_view("order", order)};
  raise_on_failure(pack(stored, weight, DeviceScope(weight.bytes.device).stream()));
}

void unpack_op(const Tensor& codes, const Tensor& scales, const OptionalTensor& zero_points,
               const Tensor& packed, const OptionalTensor& order, int64_t channels, int64_t width,
               int64_t group_size, int64_t kind) {
  StoredWeight stored{{output_view("codes", codes)}, output_view("scales", scales)};
  if (zero_points) stored.zero_points = CodeMatrix{output_view("zero_points", *zero_points)};
  const PackedWeight weight =
      packed_of(packed, order, format_of(channels, width, group_size, kind));
  raise_on_failure(unpack(weight, stored, DeviceScope(weight.bytes.device).stream()));
}

void dequantize_op(const Tensor& out, const Tensor& packed, const OptionalTensor& order,
                   int64_t channels, int64_t width, int64_t group_size, int64_t kind) {
  const PackedWeight weight =
      packed_of(packed, order, format_of(channels, width, group_size, kind));
  raise_on_failure(
      dequantize(weight, output_view("out", out), DeviceScope(weight.bytes.device).stream()));
}

Tensor linear_op(const Tensor& x, const Tensor& packed, const OptionalTensor& order,
                 const OptionalTensor& bias, int64_t channels, int64_t width, int64_t group_size,
                 int64_t kind, int64_t flags) {
  const WeightFormat format = format_of(channels, width, group_size, kind);
  WeightOnlyLinear call{input_view("x", x), packed_of(packed, order, format),
                        input_view("bias", bias)};
  return run_into_new_tensor(call, call.x, channels, call.x.dtype, flags);
}

void linear_out_op(const Tensor& out, const Tensor& x, const Tensor& packed,
                   const OptionalTensor& order, const OptionalTensor& bias, int64_t channels,
                   int64_t width, int64_t group_size, int64_t kind, int64_t flags) {
  WeightOnlyLinear call{input_view("x", x),
                        packed_of(packed, order, format_of(channels, width, group_size, kind)),
                        input_view("bias", bias), output_view("out", out)};
  run_with_workspace(call, flags);
}

AwqLinear awq_call(const Tensor& x, const Tensor& qweight, const Tensor& scales,
                   const Tensor& qzeros, const OptionalTensor& bias, int64_t group_size) {
  return {input_view("x", x),
          input_view("qweight", qweight),
          input_view("scales", scales),
          input_view("qzeros", qzeros),
          group_size,
          input_view("bias", bias)};
}

Tensor awq_op(const Tensor& x, const Tensor& qweight, const Tensor& scales, const Tensor& qzeros,
              const OptionalTensor& bias, int64_t group_size, int64_t flags) {
  AwqLinear call = awq_call(x, qweight, scales, qzeros, bias, group_size);
  return run_into_new_tensor(call, call.x, 8 * call.qweight.shape[1], call.x.dtype, flags);
}

void awq_out_op(const Tensor& out, const Tensor& x, const Tensor& qweight, const Tensor& scales,
                const Tensor& qzeros, const OptionalTensor& bias, int64_t group_size,
                int64_t flags) {
  AwqLinear call = awq_call(x, qweight, scales, qzeros, bias, group_size);
  call.out = output_view("out", out);
  run_with_workspace(call, flags);
}

}  // namespace

WeightOnlyFunction* const weight_only_linear = &linear_op;

#define QUANTERN_FORMAT "int channels, int width, int group_size, int kind"
#define QUANTERN_LINEAR_ARGUMENTS \
  "Tensor x, Tensor packed, Tensor? order, Tensor? bias, " QUANTERN_FORMAT ", int flags"
#define QUANTERN_AWQ_ARGUMENTS                                                                 \
  "Tensor x, Tensor qweight, Tensor scales, Tensor qzeros, Tensor? bias, int group_size, int " \
  "flags"

STABLE_TORCH_LIBRARY_FRAGMENT(quantern, m) {
  m.def("packed_rows(" QUANTERN_FORMAT ") -> int");
  m.def(
      "pack_weight(Tensor(a!) packed, Tensor? order, Tensor codes, int packing, Tensor scales,"
      " Tensor? zero_points, int zero_packing, int zero_offset, " QUANTERN_FORMAT ") -> ()");
  m.def(
      "unpack_weight(Tensor(a!) codes, Tensor(b!) scales, Tensor(c!)? zero_points, Tensor packed,"
      " Tensor? order, " QUANTERN_FORMAT ") -> ()");
  m.def("dequantize_weight(Tensor(a!) out, Tensor packed, Tensor? order, " QUANTERN_FORMAT
        ") -> ()");
  m.def("weight_only_linear(" QUANTERN_LINEAR_ARGUMENTS ") -> Tensor");
  m.def("weight_only_linear_out(Tensor(a!) out, " QUANTERN_LINEAR_ARGUMENTS ") -> ()");
  m.def("awq_linear(" QUANTERN_AWQ_ARGUMENTS ") -> Tensor");
  m.def("awq_linear_out(Tensor(a!) out, " QUANTERN_AWQ_ARGUMENTS ") -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(quantern, CompositeExplicitAutograd, m) {
  m.impl("packed_rows", TORCH_BOX(&packed_rows_op));
  m.impl("pack_weight", TORCH_BOX(&pack_op));
  m.impl("unpack_weight", TORCH_BOX(&unpack_op));
  m.impl("dequantize_weight", TORCH_BOX(&dequantize_op));
  m.impl("weight_only_linear", TORCH_BOX(&linear_op));
  m.impl("weight_only_linear_out", TORCH_BOX(&linear_out_op));
  m.impl("awq_linear", TORCH_BOX(&awq_op));
  m.impl("awq_linear_out", TORCH_BOX(&awq_out_op));
}

}  // namespace quantern::binding
