// MLA decode: [realign the queries] attend, merge.
#include <array>
#include <cmath>

#include "mla/backends.h"
#include "ops/gemm_call.h"
#include "ops/mla_cache.h"
#include "ops/token_copy.h"
#include "runtime/device.h"

namespace quantern {
namespace {

struct Job {
  /// With the LSE, which the workspace must also stay apart from.
  std::array<Argument, 7> inputs;
  Device device;
  MlaProblem problem;
  MlaPlan plan;
  Scratch scratch;
  std::array<int64_t, 2> realigned{Scratch::kAbsent, Scratch::kAbsent};
  int64_t scales = 0;
  int64_t values = 0;

  [[nodiscard]] int64_t workspace_bytes() const { return scratch.bytes(); }
};

Queries queries_of(const TensorView& view) {
  const int64_t* const last = &view.strides[view.rank - 1];
  return {static_cast<const uint16_t*>(view.data),
          {view.strides[0], view.rank == 4 ? view.strides[1] : 0, last[-1], last[0]}};
}

Status check_queries(const MlaDecode& call, Job& job) {
  const Argument& q_nope = job.inputs[0];
  const Argument& q_pe = job.inputs[1];
  const TensorView& view = call.q_nope;
  QUANTERN_TRY(q_nope.check({DType::kBFloat16, DType::kFloat16}));
  QUANTERN_TRY(q_nope.check_rank(std::clamp(view.rank, 3, 4)));
  const int64_t heads = view.shape[view.rank - 2];
  const int64_t tokens = view.rank == 4 ? view.shape[1] : 1;
  if (heads < 1 || heads > kMaxHeads)
    return invalid_argument("q_nope has ", heads, " heads, expected 1 to ", kMaxHeads);
  if (tokens < 1 || tokens > kMaxQueryTokens) {
    return invalid_argument("q_nope has ", tokens, " tokens for each sequence, expected 1 to ",
                            kMaxQueryTokens);
  }
  QUANTERN_TRY(q_nope.check_rows_like(view, kLatentWidth));
  QUANTERN_TRY(q_pe.check({view.dtype}));
  QUANTERN_TRY(q_pe.check_rows_like(view, kRopeWidth));
  if (!(call.softmax_scale > 0) || std::isinf(call.softmax_scale)) {
    return invalid_argument("softmax_scale is ", call.softmax_scale,
                            ", expected a positive, finite number");
  }
  job.problem = {.sequences = static_cast<int>(view.shape[0]),
                 .rows = static_cast<int>(tokens * heads),
                 .query_tokens = static_cast<int>(tokens),
                 .hidden = call.causal ? static_cast<int>(tokens) - 1 : 0,
                 .q_nope = queries_of(view),
                 .q_pe = queries_of(call.q_pe),
                 .heads = static_cast<int>(heads),
                 .by_heads = Divisor(static_cast<int>(heads)),
                 .softmax_scale = call.softmax_scale,
                 .dtype = view.dtype};
  return {};
}

Status check_sequences(const MlaDecode& call, Job& job) {
  MlaProblem& problem = job.problem;
  const Argument& table = job.inputs[4];
  const Argument& lengths = job.inputs[5];
  QUANTERN_TRY(table.check({DType::kInt32}));
  QUANTERN_TRY(table.check_rank(2));
  QUANTERN_TRY(table.check_shape({problem.sequences, call.page_table.shape[1]}));
  QUANTERN_TRY(lengths.check({DType::kInt32}));
  QUANTERN_TRY(lengths.check_shape({problem.sequences}));
  const int64_t capacity = call.page_table.shape[1] * problem.cache.page_size();
  if (capacity > kMaxWidth || capacity * problem.sequences > kMaxTableTokens) {
    return invalid_argument("page_table has room for ", problem.sequences, " x ", capacity,
                            " tokens, expected at most 2^24 for a sequence and 2^34 in all");
  }
  problem.capacity = static_cast<int>(capacity);
  problem.page_table = rows_of(call.page_table).matrix<const int32_t>();
  problem.lengths = rows_of(call.lengths).matrix<const int32_t>();
  return {};
}

Status check_results(const MlaDecode& call, Job& job) {
  Rows out;
  QUANTERN_TRY(check_vector_output(call.out, call.q_nope, kLatentWidth, {call.q_nope.dtype}, out));
  job.problem.out = out.matrix<uint16_t>();
  if (!call.lse) return {};
  const Argument& lse = job.inputs.back();
  TensorView heads = call.q_nope;
  --heads.rank;
  QUANTERN_TRY(lse.check({DType::kFloat32}));
  QUANTERN_TRY(lse.check_rows_like(heads, heads.shape[heads.rank - 1]));
  TensorView dense = *call.lse;
  make_dense(dense);
  job.problem.lse = static_cast<float*>(dense.data);
  return lse.check_layout(is_same_view(dense, *call.lse), "it must be dense");
}

Status lay_out_workspace(const MlaDecode& call, Job& job) {
  if constexpr (kBuiltWithCuda)
    job.plan = plan_mla(job.problem, call.options.batch_invariant, device_facts(job.device));
  const int64_t rows = job.plan.slots * job.problem.rows;
  if (rows > kMaxRows) {
    return invalid_argument("q_nope has ", job.problem.sequences, " sequences, whose pieces have ",
                            rows, " rows, expected at most 2^30");
  }
  for (size_t part = 0; part < job.realigned.size(); ++part) {
    const Rows queries = rows_of(*job.inputs[part].tensor);
    if (!queries.vectorizable())
      job.realigned[part] = job.scratch.take(TokenCopy(queries, job.device).bytes());
  }
  job.scales = job.scratch.take(rows * PartialScales::kPerRow * int64_t{sizeof(PartialScales)});
  job.values = job.scratch.take(rows * 2 * kLatentWidth);
  return {};
}

Status prepare(const MlaDecode& call, Job& job) {
  job.inputs = {{{"q_nope", &call.q_nope},
                 {"q_pe", &call.q_pe},
                 {"cache", &call.cache.pages},
                 optional_argument("cache_scale", call.cache.scale),
                 {"page_table", &call.page_table},
                 {"lengths", &call.lengths},
                 optional_argument("lse", call.lse)}};
  QUANTERN_TRY(check_queries(call, job));
  QUANTERN_TRY(check_cache(call.cache, call.q_nope.dtype, job.problem.cache));
  QUANTERN_TRY(check_sequences(call, job));
  QUANTERN_TRY(check_results(call, job));
  QUANTERN_TRY(
      check_placement(job.inputs, std::array{Argument{"out", &call.out}, job.inputs.back()}));
  job.device = call.out.device;
  return job.device.is_cuda() && !is_empty(call.out) ? lay_out_workspace(call, job) : Status{};
}

Status execute(Job& job, uint8_t* workspace, const Launch& launch) {
  if constexpr (kBuiltWithCuda) {
    if (job.device.is_cuda()) {
      const KernelRun kernels(launch);
      for (size_t part = 0; part < job.realigned.size(); ++part) {
        if (job.realigned[part] == Scratch::kAbsent) continue;
        TensorView view = *job.inputs[part].tensor;
        Rows rows = rows_of(view);
        view.data = workspace + job.realigned[part];
        QUANTERN_TRY(realign(rows, view.data, job.device, kernels.next(false)));
        make_dense(view);  // Both widths are whole cache lines.
        (part == 0 ? job.problem.q_nope : job.problem.q_pe) = queries_of(view);
      }
      const Partials partials{reinterpret_cast<PartialScales*>(workspace + job.scales),
                              reinterpret_cast<uint16_t*>(workspace + job.values)};
      MlaCall call{kernels.next(launch.overlap.early_weights).overlap, job.plan, job.problem,
                   partials};
      auto* attend = launch_portable_mla;
      if constexpr (kBuiltForHopper) {
        if (!device_facts(job.device).portable)
          attend = job.plan.tile.is_wide() ? launch_wide_mla : launch_narrow_mla;
      }
      QUANTERN_TRY(attend(call, job.device, launch.stream));
      call.overlap = kernels.last(true).overlap;
      return launch_mla_merge(call, job.device, launch.stream);
    }
  }
  attend_on_cpu(job.problem);
  return {};
}

}  // namespace

Status workspace_size(const MlaDecode& call, int64_t& bytes) {
  return size_workspace<Job>(call, bytes);
}
Status run(const MlaDecode& call, const WorkspaceAllocator& allocate) {
  return run_call<Job>(call, allocate);
}

}  // namespace quantern
