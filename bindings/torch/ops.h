// The ops that only allocate their results, which a chain can call in turn. Each ends in its flags.
#pragma once

#include <optional>
#include <vector>

#include "tensors.h"

namespace quantern::binding {

using OptionalTensor = std::optional<Tensor>;

/// `second` is a residual or the up values, `operand` a norm's weight or a gate's counts,
/// `constant` eps or Hadamard's scale, and `given` static scales or scale_ub. The results are those
/// of the quantizer, then the values if it has none or they are kept, then the sum with a residual.
using RowOpFunction = std::vector<Tensor>(
    const Tensor& x, const OptionalTensor& second, const OptionalTensor& operand,
    std::optional<double> constant, std::optional<int64_t> block_size, const OptionalTensor& given,
    const OptionalTensor& given_zero_points, int64_t group_rows, int64_t group_columns,
    int64_t offset, int64_t flags);
using GemmFunction = Tensor(const Tensor& a, const Tensor& a_scale, const Tensor& weight,
                            const Tensor& weight_scale, const OptionalTensor& bias,
                            int64_t n_offset, int64_t k_offset, int64_t flags);
using LinearFunction = Tensor(const Tensor& x, const Tensor& weight, const Tensor& weight_scale,
                              const OptionalTensor& bias, int64_t n_offset, int64_t k_offset,
                              int64_t flags);
using WeightOnlyFunction = Tensor(const Tensor& x, const Tensor& packed,
                                  const OptionalTensor& order, const OptionalTensor& bias,
                                  int64_t channels, int64_t width, int64_t group_size, int64_t kind,
                                  int64_t flags);
using ScaledGemmFunction = Tensor(const Tensor& a, const Tensor& a_scale,
                                  const OptionalTensor& a_zero_point, const Tensor& weight,
                                  const Tensor& weight_scale, const OptionalTensor& weight_sums,
                                  const OptionalTensor& bias, int64_t flags);
using ScaledLinearFunction = Tensor(const Tensor& x, const OptionalTensor& input_scale,
                                    const OptionalTensor& input_zero_point, const Tensor& weight,
                                    const Tensor& weight_scale, const OptionalTensor& weight_sums,
                                    const OptionalTensor& bias, int64_t flags);
using UnquantizedFunction = Tensor(const Tensor& x, const Tensor& weight,
                                   const OptionalTensor& bias, int64_t flags);

extern RowOpFunction* const row_op;
extern GemmFunction* const block_fp8_gemm;
extern LinearFunction* const block_fp8_linear;
extern WeightOnlyFunction* const weight_only_linear;
extern ScaledGemmFunction* const scaled_gemm;
extern ScaledLinearFunction* const scaled_linear;
extern UnquantizedFunction* const unquantized_linear;

}  // namespace quantern::binding
