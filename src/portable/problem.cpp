#include "portable/problem.h"

namespace quantern {
namespace {

template <class Scales>
PortableGemm without_scales(const DirectProblem<Scales>& problem) {
  const Rows bytes = as_bytes(problem.weights);
  return {.weights = {.channels = bytes.count,
                      .width = bytes.width,
                      .n_offset = problem.n_offset,
                      .k_offset = problem.k_offset,
                      .codes = static_cast<uint8_t*>(bytes.data),
                      .row_stride = bytes.strides[0]},
          .tokens = problem.tokens,
          .out = problem.out};
}

}  // namespace

PortableGemm as_portable(const BlockFp8Problem& problem) {
  PortableGemm gemm = without_scales(problem);
  const Matrix<const float>& scales = problem.scales.tokens.values;
  gemm.weights.scales = problem.scales.weights.values;
  gemm.block_scales = {.data = const_cast<float*>(scales.data),
                       .column_stride = scales.column_stride,
                       .strides = {scales.row_stride}};
  const Rows& tokens = problem.tokens;
  gemm.quantizes = tokens.dtype != problem.weights.dtype && tokens.count == 1 &&
                   tokens.vectorizable() && tokens.width <= kMaxResidentWidth;
  gemm.power_of_two = problem.scales.power_of_two;
  return gemm;
}

PortableGemm as_portable(const ScaledProblem& problem) {
  PortableGemm gemm = without_scales(problem);
  gemm.totals = problem.scales;
  return gemm;
}

PortableGemm as_portable(const WeightOnlyProblem& problem) {
  const PackedLayout& layout = problem.weight.layout;
  return {.weights = {.format = ExpertWeights::Format::kPacked,
                      .channels = layout.channels,
                      .width = layout.width,
                      .codes = problem.weight.bytes,
                      .layout = layout},
          .tokens = problem.tokens,
          .out = problem.out};
}

PortableGemm as_portable(const ExpertGemm& gemm) {
  const ExpertWeights& weights = gemm.weights;
  PortableGemm portable{
      .weights = weights,
      .tokens = gemm.tokens,
      .out = {.values = {reinterpret_cast<uint16_t*>(gemm.out.data), gemm.out.row_stride / 2, 1},
              .dtype = gemm.dtype,
              .tokens = gemm.routing.pairs,
              .channels = weights.outputs()},
      .routing = gemm.routing,
      .table = gemm.table,
      .by_pairs_per_row = gemm.by_pairs_per_row};
  if (weights.per_channel()) {
    portable.totals = {
        .tokens = {static_cast<const float*>(gemm.token_scales.data), gemm.token_scales.strides[0]},
        .channels = {weights.scales.data, weights.scales.row_stride}};
  } else if (!weights.packed()) {
    portable.block_scales = gemm.token_scales;
    portable.quantizes = gemm.tokens.dtype != DType::kFloat8E4M3;
    portable.power_of_two = gemm.power_of_two;
  }
  return portable;
}

}  // namespace quantern
