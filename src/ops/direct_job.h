// What the calls share whose weights wgmma reads as they are stored.
#pragma once

#include <array>
#include <utility>

#include "ops/dense_plan.h"
#include "ops/gemm_call.h"
#include "ops/token_copy.h"
#include "rowwise/dispatch.h"

namespace quantern {

/// What a call does before its GEMM, to leave tokens in the workspace.
enum class Preparation { kNone, kGather, kQuantize };

template <class Scales>
struct DirectJob {
  DirectProblem<Scales> problem;
  Device device;
  std::array<Argument, 7> inputs;
  DensePlan plan;
  Preparation preparation = Preparation::kNone;
  int64_t scale_bytes = 0;  ///< What a quantizer writes behind its codes: none for a static scale.

  [[nodiscard]] TokenCopy token_copy() const {
    return {problem.tokens, problem.weights.dtype, device};
  }
  [[nodiscard]] int64_t workspace_bytes() const {
    if (preparation == Preparation::kNone) return plan.workspace_bytes;
    return plan.workspace_bytes + token_copy().bytes() +
           (preparation == Preparation::kQuantize ? scale_bytes : 0);
  }

  Status check_weight(const TensorView& weight, std::initializer_list<DType> dtypes) {
    const Argument argument{"weight", &weight};
    QUANTERN_TRY(argument.check(dtypes));
    QUANTERN_TRY(argument.check_rank(2));
    const Rows& rows = problem.weights = rows_of(weight);
    const int step = kChunk / size_in_bytes(weight.dtype);
    if (rows.width == 0 || rows.width % step != 0) {
      return invalid_argument("weight has ", rows.width,
                              " columns, expected a positive multiple of ", step);
    }
    // A memory-mapped checkpoint may hold a weight at any address, so the CPU takes those.
    return argument.check_layout(rows.dense_for(weight.device),
                                 "rows must be dense, and 16-byte aligned on a GPU");
  }

  /// Checks the shapes that the weight implies.
  Status check_activations(const Argument& input, const std::optional<TensorView>& bias,
                           const TensorView& out) {
    const Rows& weights = problem.weights;
    QUANTERN_TRY(check_product(input, weights.count, weights.width, bias, out, problem.out,
                               size_in_bytes(weights.dtype) == 2));
    problem.tokens = rows_of(*input.tensor);
    return {};
  }

  /// The last checks, once each of the `inputs` has passed its own, and then the plan.
  Status place_and_plan(const TensorView& out, const GemmOptions& options) {
    QUANTERN_TRY(check_placement(inputs, std::array{Argument{"out", &out}}));
    device = out.device;
    if (problem.out.empty()) return {};
    const bool may_quantize = problem.tokens.dtype != problem.weights.dtype;
    if constexpr (kBuiltWithCuda) {
      if (device.is_cuda()) {
        // INT8 sums are exact in any order.
        const GemmShape shape{
            .tokens = problem.out.tokens,
            .channels = problem.out.channels,
            .k_blocks = problem.blocks(),
            .n_offset = problem.n_offset,
            .format = format_of(problem),
            .follows_quantizer = may_quantize || problem.weights.dtype == DType::kFloat8E4M3,
            .straddles = as_bytes(problem.weights).width % kBlock != 0};
        const PlanRequest request{
            .shape = shape,
            .batch_invariant = options.batch_invariant && problem.weights.dtype != DType::kInt8,
            .may_quantize = may_quantize,
            .overlap = options.launch.overlap,
            .static_scale = may_quantize && scale_bytes == 0};
        plan = DensePlan::of(problem, request, device);
      }
    }
    if (may_quantize) {
      if (!plan.quantizes()) preparation = Preparation::kQuantize;
    } else if (device.is_cuda() &&
               !(problem.tokens.evenly_spaced() && problem.tokens.vectorizable())) {
      preparation = Preparation::kGather;
    }
    return {};
  }

  /// `add_scales(quantizer, memory)` completes the row op that quantizes the tokens, and points the
  /// problem at its scales.
  template <class AddScales>
  Status run(uint8_t* workspace, Launch launch, AddScales add_scales) {
    if (preparation != Preparation::kNone) {
      uint8_t* const prepared = workspace + plan.workspace_bytes;
      const auto [first, second] = plan.overlap_with_preparation(launch.overlap);
      launch.overlap = second;
      if (preparation == Preparation::kQuantize) {
        const TokenCopy copy = token_copy();
        const Rows input = std::exchange(problem.tokens, copy.rows_at(prepared));
        RowProblem quantizer{.rows = input.count,
                             .width = input.width,
                             .tensors = {.input = input, .codes = problem.tokens}};
        add_scales(quantizer, prepared + copy.bytes());
        QUANTERN_TRY(dispatch(quantizer, device, {launch.stream, first}));
      } else {
        QUANTERN_TRY(realign(problem.tokens, prepared, device, {launch.stream, first}));
      }
    }
    if constexpr (kBuiltWithCuda) {
      if (device.is_cuda()) return plan.launch(problem, workspace, device, launch);
    }
    gemm_on_cpu(problem);
    return {};
  }
};

}  // namespace quantern
