#include "quantern/row_op.h"

#include <algorithm>
#include <cmath>

#include "ops/quantized_tensor.h"
#include "rowwise/dispatch.h"

namespace quantern {
namespace {

/// A call's problem, and the tensors beyond x that its checks have met.
struct Job {
  RowProblem problem;
  Argument out{"out"};
  Argument weight{"weight"};
  Argument residual{"residual"};
  Argument sum{"sum"};
  Argument up{"up"};
  Argument counts{"counts"};
  Argument codes{"codes"};
  Argument scales{"scales"};
  Argument zero_points{"zero_points"};
  Argument scale_ub{"scale_ub"};
};

/// For an optional tensor in the dtype of x, with its rows and `width` columns.
Status check_like(const std::optional<TensorView>& tensor, const TensorView& x, int width,
                  Argument& argument, Rows& rows) {
  if (!tensor) return {};
  argument.tensor = &*tensor;
  QUANTERN_TRY(argument.check({x.dtype}));
  QUANTERN_TRY(argument.check_rows_like(x, width));
  rows = rows_of(*tensor);
  return {};
}

Status check_prologue(std::monostate /*none*/, const TensorView& /*x*/, Job& /*job*/) { return {}; }

Status check_prologue(const RmsNorm& norm, const TensorView& x, Job& job) {
  RowProblem& problem = job.problem;
  if (!std::isfinite(norm.eps) || norm.eps < 0) {
    return invalid_argument("eps is ", norm.eps, ", expected a finite number, 0 or more");
  }
  problem.prologue = PrologueKind::kNorm;
  problem.norm = {.eps = norm.eps,
                  .inverse_width = 1 / static_cast<float>(std::max(problem.width, 1)),
                  .weight_offset = norm.unit_offset ? 1 : -0.0F,
                  .rounds_once = norm.unit_offset || norm.round_once};
  if (norm.weight) {
    job.weight.tensor = &*norm.weight;
    QUANTERN_TRY(x.dtype == DType::kFloat32 ? job.weight.check({x.dtype})
                                            : job.weight.check({x.dtype, DType::kFloat32}));
    QUANTERN_TRY(job.weight.check_shape({problem.width}));
    problem.tensors.weight = rows_of(*norm.weight);
    problem.norm.has_wider_weights = norm.weight->dtype != x.dtype;
  }
  if (norm.sum && !norm.residual) return invalid_argument("sum is given, expected a residual too");
  QUANTERN_TRY(check_like(norm.residual, x, problem.width, job.residual, problem.tensors.second));
  problem.tensors.sum = problem.tensors.second;
  return check_like(norm.sum, x, problem.width, job.sum, problem.tensors.sum);
}

Status check_prologue(const GatedActivation& gate, const TensorView& x, Job& job) {
  RowProblem& problem = job.problem;
  problem.prologue = PrologueKind::kGate;
  QUANTERN_TRY(check_like(gate.up, x, problem.width, job.up, problem.tensors.second));
  if (!gate.up) {
    if (problem.width % 2 != 0) {
      return invalid_argument("x has ", problem.width,
                              " columns, expected an even number: the gate, then the up values");
    }
    TensorView half = x;
    half.shape[x.rank - 1] = problem.width /= 2;
    problem.tensors.input = rows_of(half);
    half.data =
        static_cast<char*>(x.data) + problem.width * x.strides[x.rank - 1] * size_in_bytes(x.dtype);
    problem.tensors.second = rows_of(half);
  }
  problem.activation = gate.activation;
  if (gate.counts) {
    job.counts.tensor = &*gate.counts;
    QUANTERN_TRY((Argument{"x, with counts,", &x}.check_rank(3)));
    QUANTERN_TRY(job.counts.check({DType::kInt32}));
    QUANTERN_TRY(job.counts.check_shape({x.shape[0]}));
    problem.counts = rows_of(*gate.counts);
    problem.expert_rows = static_cast<int>(x.shape[1]);
  }
  return {};
}

Status check_prologue(const Hadamard& hadamard, const TensorView& /*x*/, Job& job) {
  RowProblem& problem = job.problem;
  const int64_t block = hadamard.block_size.value_or(problem.width);
  const auto size = block >= 2 && block <= kMaxHadamardBlock
                        ? hadamard_size(static_cast<int>(block))
                        : std::nullopt;
  if (!size) {
    return invalid_argument(hadamard.block_size ? "block_size" : "block_size, the width of x,",
                            " is ", block, ", expected 1, 12, 20 or 28 times a power of two, from",
                            " 2 to ", kMaxHadamardBlock);
  }
  if (problem.width % block != 0) {
    return invalid_argument("x has ", problem.width,
                            " columns, expected a multiple of block_size, ", block);
  }
  const float scale = hadamard.scale.value_or(1 / std::sqrt(static_cast<double>(block)));
  if (!std::isfinite(scale)) {
    return invalid_argument("scale is ", scale, ", expected a finite number");
  }
  problem.prologue = PrologueKind::kHadamard;
  problem.hadamard = {*size, scale};
  return {};
}

Status choose_scaling(const Quantizer& quantizer, RowProblem& problem) {
  const GroupShape group = quantizer.result.group;
  if (quantizer.static_scales) {
    problem.scaling = Scaling::kStatic;
  } else if (group == kPerToken) {
    problem.scaling = Scaling::kToken;
  } else if (group.rows == 1) {
    if (group.columns != 64 && group.columns != 128) {
      return invalid_argument("group_size is ", group.columns, ", expected 64 or 128");
    }
    problem.scaling = Scaling::kGroup;
  } else if (group == kPerTensor || group == kPerBlock) {
    problem.scaling = group == kPerTensor ? Scaling::kTensor : Scaling::kBlock;
  } else {
    return invalid_argument("group_shape is [", group.rows, ", ", group.columns,
                            "], expected a token, a group of one, a block or the tensor");
  }
  return {};
}

/// Refuses an option that the quantizer would otherwise have to ignore.
Status check_options(const Quantizer& quantizer, const RowProblem& problem) {
  const QuantizedTensor& result = quantizer.result;
  const bool spans_rows = problem.scaling == Scaling::kTensor || problem.scaling == Scaling::kBlock;
  if (spans_rows && problem.prologue != PrologueKind::kNone) {
    return invalid_argument("quantizer finds scales across rows, so it cannot follow a prologue; ",
                            "expected one per token, per group or static");
  }
  if (spans_rows && (result.zero_points || result.scales.dtype == DType::kInt32)) {
    return invalid_argument("quantizer finds scales across rows, so it takes neither zero_points ",
                            "nor packed scales");
  }
  if (quantizer.scale_ub && (spans_rows || quantizer.static_scales || result.zero_points)) {
    return invalid_argument("scale_ub is given, expected only for scales per token or per group, ",
                            "without zero points");
  }
  if (quantizer.static_scales && quantizer.power_of_two_scales) {
    return invalid_argument("power_of_two_scales is set, but static scales are used as they are");
  }
  const bool columns_stay =
      problem.prologue == PrologueKind::kNorm || problem.prologue == PrologueKind::kHadamard;
  if (result.offset != 0 && (spans_rows || columns_stay)) {
    return invalid_argument("offset is ", result.offset,
                            ", expected 0 for blocks, and after RMSNorm or Hadamard");
  }
  return {};
}

Status check_quantizer(const Quantizer& quantizer, const TensorView& x, Job& job) {
  RowProblem& problem = job.problem;
  const QuantizedTensor& result = quantizer.result;
  QUANTERN_TRY(choose_scaling(quantizer, problem));
  QUANTERN_TRY(check_options(quantizer, problem));
  if (problem.scaling == Scaling::kBlock) QUANTERN_TRY((Argument{"weight", &x}.check_rank(2)));
  QUANTERN_TRY(check_quantized(result, x, problem.width, problem.grid));
  problem.tensors.codes = rows_of(result.codes);
  problem.power_of_two = quantizer.power_of_two_scales || problem.grid.packed();
  job.codes.tensor = &result.codes;
  job.scales.tensor = &result.scales;
  job.zero_points = optional_argument("zero_points", result.zero_points);
  if (quantizer.scale_ub) {
    job.scale_ub.tensor = &*quantizer.scale_ub;
    QUANTERN_TRY(job.scale_ub.check({DType::kFloat32}));
    QUANTERN_TRY(job.scale_ub.check_shape({1}));
    problem.scale_ub = static_cast<const float*>(quantizer.scale_ub->data);
  }
  return {};
}

Status check_places(const RowOp& call, const Job& job) {
  const Argument x{"x", &call.x};
  // In place, x counts as the output: every thread writes only what it has read itself.
  const bool in_place = call.out && is_same_view(*call.out, call.x);
  const Argument out = in_place ? x : job.out;
  // An argument that may be read or written counts as one, and as nothing for the other.
  const Argument nothing;
  const bool keeps_residual = job.sum.tensor != nullptr;
  const bool given = job.problem.scaling == Scaling::kStatic;
  return check_placement(
      {{x, job.weight, job.up, job.counts, keeps_residual ? job.residual : nothing,
        given ? job.scales : job.scale_ub, given ? job.zero_points : nothing}},
      {{out, keeps_residual ? job.sum : job.residual, job.codes, given ? nothing : job.scales,
        given ? nothing : job.zero_points}});
}

}  // namespace

Status run(const RowOp& call) {
  const TensorView& x = call.x;
  QUANTERN_TRY((Argument{"x", &x}.check({DType::kBFloat16, DType::kFloat16, DType::kFloat32})));
  if (!call.out && !call.quantizer) {
    return invalid_argument("the call has neither out nor a quantizer, expected one or both");
  }
  Job job;
  RowProblem& problem = job.problem;
  problem.tensors.input = rows_of(x);
  problem.rows = problem.tensors.input.count;
  problem.width = problem.tensors.input.width;
  QUANTERN_TRY(std::visit([&](const auto& prologue) { return check_prologue(prologue, x, job); },
                          call.prologue));
  QUANTERN_TRY(check_like(call.out, x, problem.width, job.out, problem.tensors.out));
  if (call.quantizer) QUANTERN_TRY(check_quantizer(*call.quantizer, x, job));
  QUANTERN_TRY(check_places(call, job));
  return dispatch(problem, x.device, call.launch);
}

}  // namespace quantern
