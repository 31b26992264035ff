#include "quantern/block_fp8.h"

#include <array>

#include "gemm/backends.h"
#include "gemm/plan.h"
#include "quantize/backends.h"
#include "runtime/checks.h"

namespace quantern {
namespace {

/// What a call does before its GEMM, to leave codes in the workspace.
enum class Preparation { kNone, kPack, kQuantize };

/// A call whose arguments have passed every check.
struct Job {
  GemmProblem problem;
  Device device;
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

Argument bias_of(const BlockFp8Weight& weight) {
  return {"bias", weight.bias ? &*weight.bias : nullptr};
}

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
      weight.codes.device.is_cuda() ? rows.vectorizable : rows.column_stride == 1,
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
  QUANTERN_TRY(input.check_rows_like(*input.tensor, problem.weights.width));
  problem.tokens = rows_of(*input.tensor);

  const Argument output{"out", &out};
  QUANTERN_TRY(output.check({DType::kBFloat16, DType::kFloat16}));
  QUANTERN_TRY(output.check_rows_like(*input.tensor, problem.weights.count));
  const Rows rows = rows_of(out);
  QUANTERN_TRY(output.check_layout(rows.evenly_spaced() && rows.column_stride == 1,
                                   "rows must be dense and evenly spaced"));
  problem.out = {.values = rows.matrix<uint16_t>(),
                 .dtype = out.dtype,
                 .tokens = rows.count,
                 .channels = rows.width,
                 .vectorizable = rows.vectorizable};
  if (weight.bias) {
    QUANTERN_TRY(bias_of(weight).check({out.dtype}));
    QUANTERN_TRY(bias_of(weight).check_shape({rows.width}));
    problem.out.bias = rows_of(*weight.bias).matrix<const uint16_t>();
  }
  return {};
}

/// Planning takes up to several microseconds, and a model asks for the same few plans all the time.
[[maybe_unused]] const GemmPlan& remembered_plan(const PlanRequest& request, Device device,
                                                 const DeviceFacts& facts) {
  struct Entry {
    PlanRequest request;
    Device device;
    GemmPlan plan;
  };
  thread_local std::array<Entry, 16> entries;
  thread_local size_t oldest = 0;
  for (const Entry& entry : entries) {
    if (entry.request == request && entry.device == device) return entry.plan;
  }
  Entry& entry = entries[oldest++ % entries.size()];
  entry = {request, device, plan_gemm(request, facts)};
  return entry.plan;
}

/// Requires checked arguments.
void plan(Job& job, Device device, const GemmOptions& options, bool may_quantize) {
  const GemmProblem& problem = job.problem;
  job.device = device;
  if (job.empty()) return;
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda()) {
      const GemmShape shape{problem.out.tokens, problem.out.channels, problem.weight_scales.blocks,
                            problem.n_offset};
      job.plan =
          remembered_plan({shape, options.batch_invariant, may_quantize, options.launch.overlap},
                          device, device_facts(device));
    }
  }
  if (may_quantize) {
    if (!quantizes(job.plan)) job.preparation = Preparation::kQuantize;
  } else if (device.is_cuda() && !(problem.tokens.evenly_spaced() && problem.tokens.vectorizable)) {
    job.preparation = Preparation::kPack;
  }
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
  QUANTERN_TRY(check_placement({a,
                                scales,
                                {"weight", &call.weight.codes},
                                {"weight_scale", &call.weight.scales},
                                bias_of(call.weight)},
                               {{"out", &call.out}}));
  plan(job, call.a.device, call.options, false);
  return {};
}

Status prepare(const BlockFp8Linear& call, Job& job) {
  const Argument x{"x", &call.x};
  QUANTERN_TRY(x.check({DType::kBFloat16, DType::kFloat16}));
  QUANTERN_TRY((Argument{"out", &call.out}.check({call.x.dtype})));
  QUANTERN_TRY(check_operands(x, call.weight, call.out, job.problem));
  QUANTERN_TRY(check_placement({x,
                                {"weight", &call.weight.codes},
                                {"weight_scale", &call.weight.scales},
                                bias_of(call.weight)},
                               {{"out", &call.out}}));
  job.problem.power_of_two_scales = call.power_of_two_scales;
  plan(job, call.x.device, call.options, true);
  return {};
}

Argument input_of(const BlockFp8Gemm& call) { return {"a", &call.a}; }
Argument input_of(const BlockFp8Linear& call) { return {"x", &call.x}; }
Argument input_scales_of(const BlockFp8Gemm& call) { return {"a_scale", &call.a_scales}; }
Argument input_scales_of(const BlockFp8Linear& /*call*/) { return {"a_scale", nullptr}; }

template <class Call>
Status check_workspace(const Call& call, const Workspace& workspace, int64_t needed) {
  const auto address = reinterpret_cast<uintptr_t>(workspace.data);
  if (workspace.bytes < needed || address == 0 || address % 16 != 0) {
    return invalid_argument("workspace has ", workspace.bytes, " bytes at address ", workspace.data,
                            ", expected ", needed, " bytes aligned to 16");
  }
  const TensorView used = contiguous_view(workspace.data, DType::kUInt8, {needed});
  return check_apart({"workspace", &used}, {input_of(call),
                                            input_scales_of(call),
                                            {"weight", &call.weight.codes},
                                            {"weight_scale", &call.weight.scales},
                                            bias_of(call.weight),
                                            {"out", &call.out}});
}

/// Fills the workspace, and points the problem at it.
Status run_preparation(Job& job, uint8_t* workspace, const Launch& launch) {
  GemmProblem& problem = job.problem;
  const Rows input = problem.tokens;
  problem.tokens =
      rows_of(contiguous_view(workspace, DType::kFloat8E4M3, {input.count, input.width}));
  if constexpr (kBuiltWithCuda) {
    if (job.preparation == Preparation::kPack) {
      return launch_pack_rows(input, workspace, job.device, launch);
    }
  }
  TensorView scales = contiguous_view(workspace + job.code_bytes(), DType::kFloat32,
                                      {input.count, problem.weight_scales.blocks});
  scales.strides = {1, input.count};  // The GEMM loads one block of many tokens at a time.
  problem.token_scales = scales_of(rows_of(scales));
  return quantize({.input = input,
                   .codes = problem.tokens,
                   .scales = rows_of(scales),
                   .column_offset = problem.k_offset,
                   .power_of_two = problem.power_of_two_scales},
                  job.device, launch);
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
    QUANTERN_TRY(check_workspace(call, workspace, job.workspace_bytes()));
    Overlap first = launch.overlap.step(0, 2);
    launch.overlap = launch.overlap.step(1, 2);
    if (!joins_quantizer(job.plan)) first.early_successor = launch.overlap.early_weights = false;
    QUANTERN_TRY(
        run_preparation(job, static_cast<uint8_t*>(workspace.data), {launch.stream, first}));
  }
  if constexpr (kBuiltWithCuda) {
    if (job.device.is_cuda()) {
      return std::visit(
          [&](const auto& tiling) {
            return launch_block_gemm(job.problem, tiling, job.device, launch);
          },
          job.plan);
    }
  }
  block_gemm_on_cpu(job.problem);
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
