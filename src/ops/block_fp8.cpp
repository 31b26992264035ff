#include "quantern/block_fp8.h"

#include <array>

#include "gemm/backends.h"
#include "gemm/plan.h"
#include "ops/gemm_call.h"
#include "rowwise/dispatch.h"

namespace quantern {
namespace {

/// What a call does before its GEMM, to leave codes in the workspace.
enum class Preparation { kNone, kGather, kQuantize };

/// A call whose arguments have passed every check.
struct Job {
  GemmProblem problem;
  Device device;
  std::array<Argument, 5> inputs;
  GemmPlan plan;
  Preparation preparation = Preparation::kNone;

  [[nodiscard]] bool empty() const { return problem.out.tokens == 0 || problem.out.channels == 0; }
  [[nodiscard]] int64_t code_bytes() const {
    return int64_t{problem.tokens.count} * problem.tokens.width;
  }
  [[nodiscard]] int64_t workspace_bytes() const {
    if (preparation == Preparation::kNone) return 0;
    const int64_t scales = int64_t{problem.tokens.count} * problem.weight_scales.blocks;
    return code_bytes() + (preparation == Preparation::kQuantize ? 4 * scales : 0);
  }
};

BlockScales scales_of(const Rows& rows) {
  return {rows.matrix<const float>(), rows.count, rows.width};
}

Status check_weight(const BlockFp8Weight& weight, GemmProblem& problem) {
  const Argument codes{"weight", &weight.codes};
  const Argument scales{"weight_scale", &weight.scales};
  QUANTERN_TRY(check_offset("n_offset", weight.n_offset, 1, kBlock));
  QUANTERN_TRY(check_offset("k_offset", weight.k_offset, kChunk, kBlock));
  QUANTERN_TRY(codes.check({DType::kFloat8E4M3}));
  QUANTERN_TRY(codes.check_rank(2));
  problem.weights = rows_of(weight.codes);
  problem.n_offset = static_cast<int>(weight.n_offset);
  problem.k_offset = static_cast<int>(weight.k_offset);
  const Rows& rows = problem.weights;
  if (rows.width == 0 || rows.width % kChunk != 0) {
    return invalid_argument("weight has ", rows.width,
                            " columns, expected a positive multiple of 16");
  }
  // A memory-mapped checkpoint may hold a weight at any address, so the CPU takes those.
  QUANTERN_TRY(codes.check_layout(
      weight.codes.device.is_cuda() ? rows.vectorizable() : rows.column_stride == 1,
      "rows must be dense, and 16-byte aligned on a GPU"));
  QUANTERN_TRY(scales.check({DType::kFloat32}));
  QUANTERN_TRY(scales.check_shape({ceil_div(problem.n_offset + rows.count, kBlock),
                                   ceil_div(problem.k_offset + rows.width, kBlock)}));
  problem.weight_scales = scales_of(rows_of(weight.scales));
  return {};
}

/// Checks the weight, and the shapes that it implies for the input, the output and the bias.
Status check_operands(const Argument& input, const BlockFp8Weight& weight, const TensorView& out,
                      GemmProblem& problem) {
  QUANTERN_TRY(check_weight(weight, problem));
  QUANTERN_TRY(check_product(input, problem.weights.count, problem.weights.width, weight.bias, out,
                             problem.out));
  problem.tokens = rows_of(*input.tensor);
  return {};
}

/// The last checks, once each tensor has passed its own, and then the plan.
template <class Call>
Status place_and_plan(const Call& call, const Argument& input, const Argument& input_scales,
                      Job& job) {
  job.inputs = {{input,
                 input_scales,
                 {"weight", &call.weight.codes},
                 {"weight_scale", &call.weight.scales},
                 optional_argument("bias", call.weight.bias)}};
  QUANTERN_TRY(check_placement(job.inputs, std::array{Argument{"out", &call.out}}));
  const GemmProblem& problem = job.problem;
  const Device device = job.device = input.tensor->device;
  const bool may_quantize = input_scales.tensor == nullptr;
  if (job.empty()) return {};
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda()) {
      const GemmShape shape{problem.out.tokens, problem.out.channels, problem.weight_scales.blocks,
                            problem.n_offset};
      job.plan = remembered_plan(
          {shape, call.options.batch_invariant, may_quantize, call.options.launch.overlap}, device,
          device_facts(device));
    }
  }
  if (may_quantize) {
    if (!quantizes(job.plan)) job.preparation = Preparation::kQuantize;
  } else if (device.is_cuda() &&
             !(problem.tokens.evenly_spaced() && problem.tokens.vectorizable())) {
    job.preparation = Preparation::kGather;
  }
  return {};
}

Status prepare(const BlockFp8Gemm& call, Job& job) {
  const Argument a{"a", &call.a};
  const Argument scales{"a_scale", &call.a_scales};
  QUANTERN_TRY(a.check({DType::kFloat8E4M3}));
  QUANTERN_TRY(check_operands(a, call.weight, call.out, job.problem));
  QUANTERN_TRY(scales.check({DType::kFloat32}));
  QUANTERN_TRY(scales.check_rows_like(call.a, job.problem.weight_scales.blocks));
  const Rows scale_rows = rows_of(call.a_scales);
  QUANTERN_TRY(scales.check_layout(scale_rows.evenly_spaced(), "rows must be evenly spaced"));
  job.problem.token_scales = scales_of(scale_rows);
  return place_and_plan(call, a, scales, job);
}

Status prepare(const BlockFp8Linear& call, Job& job) {
  const Argument x{"x", &call.x};
  QUANTERN_TRY(x.check({DType::kBFloat16, DType::kFloat16}));
  QUANTERN_TRY((Argument{"out", &call.out}.check({call.x.dtype})));
  QUANTERN_TRY(check_operands(x, call.weight, call.out, job.problem));
  job.problem.power_of_two_scales = call.power_of_two_scales;
  return place_and_plan(call, x, {"a_scale"}, job);
}

/// Fills the workspace, and points the problem at it.
Status run_preparation(Job& job, uint8_t* workspace, const Launch& launch) {
  GemmProblem& problem = job.problem;
  const Rows input = problem.tokens;
  problem.tokens =
      rows_of(contiguous_view(workspace, DType::kFloat8E4M3, {input.count, input.width}));
  if constexpr (kBuiltWithCuda) {
    if (job.preparation == Preparation::kGather) {
      return launch_gather_rows(input, nullptr, workspace, job.device, launch);
    }
  }
  TensorView scales = contiguous_view(workspace + job.code_bytes(), DType::kFloat32,
                                      {input.count, problem.weight_scales.blocks});
  scales.strides = {1, input.count};  // The GEMM loads one block of many tokens at a time.
  problem.token_scales = scales_of(rows_of(scales));
  RowProblem quantizer{.rows = input.count,
                       .width = input.width,
                       .power_of_two = problem.power_of_two_scales,
                       .scaling = Scaling::kGroup,
                       .tensors = {.input = input, .codes = problem.tokens},
                       .grid = make_grid({1, kBlock}, problem.k_offset, input)};
  quantizer.grid.scales = rows_of(scales);
  return dispatch(quantizer, job.device, launch);
}

template <class Call>
Status size_workspace(const Call& call, int64_t& bytes) {
  Job job;
  QUANTERN_TRY(prepare(call, job));
  bytes = job.workspace_bytes();
  return {};
}

template <class Call>
Status run_call(const Call& call, const WorkspaceAllocator& allocate) {
  Job job;
  QUANTERN_TRY(prepare(call, job));
  if (job.empty()) return {};
  Launch launch = call.options.launch;
  if (job.preparation != Preparation::kNone) {
    const Workspace workspace = allocate(job.workspace_bytes());
    QUANTERN_TRY(check_workspace(workspace, job.workspace_bytes(), job.inputs, call.out));
    const auto [first, second] = overlap_with_preparation(job.plan, launch.overlap);
    launch.overlap = second;
    QUANTERN_TRY(
        run_preparation(job, static_cast<uint8_t*>(workspace.data), {launch.stream, first}));
  }
  if constexpr (kBuiltWithCuda) {
    if (job.device.is_cuda()) return launch_plan(job.problem, job.plan, job.device, launch);
  }
  gemm_on_cpu(job.problem);
  return {};
}

}  // namespace

Status workspace_size(const BlockFp8Gemm& call, int64_t& bytes) {
  return size_workspace(call, bytes);
}
Status workspace_size(const BlockFp8Linear& call, int64_t& bytes) {
  return size_workspace(call, bytes);
}

Status run(const BlockFp8Gemm& call, const WorkspaceAllocator& allocate) {
  return run_call(call, allocate);
}
Status run(const BlockFp8Linear& call, const WorkspaceAllocator& allocate) {
  return run_call(call, allocate);
}

Status run(const BlockFp8Gemm& call, Workspace workspace) {
  return run(call, [=](int64_t) { return workspace; });
}
Status run(const BlockFp8Linear& call, Workspace workspace) {
  return run(call, [=](int64_t) { return workspace; });
}

}  // namespace quantern
