#include "rowwise/plan.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

namespace quantern {
namespace {

/// Three CTAs for each SM, which is what fits beside a GEMM.
constexpr int64_t kCrowdingValues = 3 * kCtaThreads * kChunk;
/// From this many values for each SM, a kernel takes several waves.
constexpr int64_t kStreamingValues = 3 * kMaxTeam * kChunk;
/// Enough to keep DRAM busy while a team computes. More makes it less efficient.
constexpr int64_t kLookAheadBytesPerSm = 16 << 10;

PrologueForm form_of(const RowProblem& problem) {
  const HadamardSize size = problem.hadamard.size;
  switch (problem.prologue) {
    case PrologueKind::kNorm:
      return problem.tensors.weight.present() &&
                     (problem.norm.rounds_once || problem.norm.has_wider_weights)
                 ? PrologueForm::kWideNorm
                 : PrologueForm::kNorm;
    case PrologueKind::kGate:
      return problem.counts.present() ? PrologueForm::kMaskedGate : PrologueForm::kGate;
    case PrologueKind::kHadamard:
      return size.outer > 1 || size.bits > kSegmentBits ? PrologueForm::kWideHadamard
                                                        : PrologueForm::kHadamard;
    default:
      return PrologueForm::kNone;
  }
}

RowLayout layout_of(const RowProblem& problem) {
  RowLayout layout = problem.width % kVector == 0 ? RowLayout::kAligned : RowLayout::kRagged;
  for (const Rows* rows : problem.tensors.all()) {
    if (!rows->present()) continue;
    if (rows->column_stride != 1) return RowLayout::kAny;
    if (rows->alignment < std::min(kVector * size_in_bytes(rows->dtype), 16))
      layout = RowLayout::kRagged;
  }
  return layout;
}

std::optional<RowOutput> output_of(const RowProblem& problem) {
  if (problem.scaling == Scaling::kNone) return RowOutput{};
  const ScaleGrid& grid = problem.grid;
  const bool usual = problem.scaling == Scaling::kGroup
                         ? grid.group_columns == kBlock && problem.scale_ub == nullptr
                         : grid.groups == 1 && (grid.group_rows == 1 || grid.scales.count == 1);
  if (!usual || grid.packed() || problem.tensors.out.present()) return std::nullopt;
  return RowOutput{problem.scaling, grid.format};
}

/// Nothing if the strides do not allow it.
std::optional<RowRuns> runs_of(const Rows& rows, int length) {
  if (rows.rank > 2 || (rows.rank == 2 && rows.extents[0] != length)) return std::nullopt;
  const int64_t inner = rows.count == 1 ? 0 : rows.strides[0];  // One row serves all.
  const int64_t outer = rows.rank == 2 ? rows.strides[1] : length < rows.count ? length * inner : 0;
  if (!std::in_range<uint32_t>(std::max(inner, outer))) return std::nullopt;
  return RowRuns{rows.data, static_cast<uint32_t>(inner), static_cast<uint32_t>(outer)};
}

/// Whether the rows of all tensors lie in runs of one length.
bool split_into_runs(const RowProblem& problem, RowPlan& plan) {
  const auto tensors = problem.tensors.all();
  const Rows& scales = problem.grid.scales;
  plan.run_rows = scales.rank > 1 ? scales.extents[0] : problem.rows;
  for (const Rows* rows : tensors) {
    if (rows->rank > 1) plan.run_rows = rows->extents[0];
  }
  const auto split = [&](const Rows& rows, RowRuns& target) {
    const std::optional<RowRuns> runs = runs_of(rows, plan.run_rows);
    target = runs.value_or(target);
    return runs.has_value();
  };
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!split(*tensors[i], *plan.tensors.all()[i])) return false;
  }
  plan.scale_stride = scales.column_stride;
  return split(scales, plan.scales);
}

/// A shuffle loads the shared-memory pipe as one access does, and a pass takes four, with those
/// that enter and leave shared memory. So shuffles go as far as they can if that saves the pass.
HadamardPlan plan_hadamard(HadamardSize size) {
  HadamardPlan plan{
      .register_bits = size.bits, .second_order = size.outer, .second_stride = 1 << size.bits};
  if (size.bits <= kSegmentBits) return plan;
  plan.register_bits = kOctetBits;
  const int rest = size.bits - kOctetBits;
  plan.first_order = 1 << (rest <= 5 ? rest : ceil_div(rest, 2));
  if (size.outer == 1) {
    plan.second_order = (1 << rest) / plan.first_order;
    plan.second_stride = kBlock * plan.first_order;
  }
  return plan;
}

int team_for(int columns, int chunks) {
  const int threads = ceil_div(columns, chunks * kChunk);
  if (threads >= kWarpSize) return round_up(threads, kWarpSize);
  return std::max(static_cast<int>(std::bit_ceil<unsigned>(threads)), kOctet);
}

/// The leanest variant that can hold `columns` at once.
RowVariant choose_variant(const RowProblem& problem, const RowPlan& plan, int columns) {
  const RowLayout layout = layout_of(problem);
  const std::optional<RowOutput> output = output_of(problem);
  // In a stream, teams of half the size hide each other's barriers better. A norm gains from that
  // the soonest, unless a residual has doubled its loads already.
  const int roomy_team = (problem.prologue == PrologueKind::kNorm ? 1 : 2) * kCtaThreads;
  const bool prefers_two =
      plan.streams && columns > roomy_team * kChunk && !problem.tensors.second.present();
  for (const RowVariant variant : {RowVariant{layout, prefers_two ? 2 : 1, output},
                                   RowVariant{layout, prefers_two ? 1 : 2, output},
                                   RowVariant{layout, 1}, RowVariant{layout, 2}}) {
    if (is_compiled(variant, problem.tensors.input.dtype, plan.prologue) &&
        columns <= variant.max_columns(plan.prologue)) {
      return variant;
    }
  }
  return {};
}

/// Cuts the `span` columns of a row into tiles, which end where granules do unless those are
/// larger.
void choose_tiles(const RowProblem& problem, int span, int granule, RowPlan& plan) {
  const int chunks = plan.variant.chunks;
  const int capacity = plan.variant.max_columns(plan.prologue);
  const int even_share = team_for(ceil_div(span, ceil_div(span, kCtaThreads * kChunk)), 1) * kChunk;
  const int wanted = problem.reduces_rows() ? capacity : even_share;
  plan.hadamard.parts = static_cast<int>(std::bit_ceil<unsigned>(ceil_div(granule, capacity)));
  plan.tile_columns = span <= wanted ? span
                                     : std::min(std::max(wanted / granule, 1) * granule, span) /
                                           plan.hadamard.parts;
  const int tiles = ceil_div(span, plan.tile_columns);
  plan.team_tiles = problem.reduces_rows() ? tiles : plan.hadamard.parts;
  plan.column_ctas = tiles / plan.team_tiles;

  plan.team = team_for(plan.tile_columns, chunks);
  // Whole warps, but no more teams than that takes if rows are few.
  plan.teams = std::clamp(kCtaThreads / plan.team, 1,
                          round_up(problem.rows, std::max(kWarpSize / plan.team, 1)));
  if (plan.prologue == PrologueForm::kWideHadamard) {
    plan.team_shared_bytes = static_cast<int>(sizeof(TeamScratch)) +
                             4 * plan.hadamard.parts * chunks * plan.team * kChunk;
  } else if (problem.reduces_rows() && plan.team > kWarpSize) {
    plan.team_shared_bytes = sizeof(TeamScratch);
  }
}

int row_ctas_for(const RowProblem& problem, const RowPlan& plan, const DeviceFacts& device) {
  if (plan.prologue != PrologueForm::kMaskedGate) return ceil_div(problem.rows, plan.teams);
  // However many rows the experts have room for, a few full ones are enough to fill the GPU.
  const int experts = problem.counts.width;
  const int resident =
      ceil_div(device.sm_count * kMaxTeam / (plan.team * plan.teams), plan.column_ctas);
  const int share = ceil_div(resident, std::clamp(experts / 4, 1, 4));
  return experts * std::min(ceil_div(problem.expert_rows, plan.teams), share);
}

}  // namespace

RowPlan plan_rows(const RowProblem& problem, const DeviceFacts& device) {
  const Rows& input = problem.tensors.input;
  const int64_t values = int64_t{input.count} * problem.width;
  RowPlan plan{.prologue = form_of(problem),
               .lead = problem.scaling == Scaling::kGroup ? problem.grid.offset : 0,
               .streams = values > kStreamingValues * device.sm_count,
               .hadamard = plan_hadamard(problem.hadamard.size)};
  // Groups and Hadamard blocks both end where a granule does.
  const int granule = std::lcm(kBlock, problem.hadamard.size.block());
  const int span = round_up(std::max(plan.lead + problem.width, 1), kBlock);
  if (split_into_runs(problem, plan)) {
    const int columns = problem.reduces_rows() ? span : std::min(granule, span);
    // The general variant passes less through shared memory at a time.
    const int64_t passed = plan.prologue == PrologueForm::kWideHadamard
                               ? round_up(columns, 2 * kChunk * kWarpSize)
                               : 0;
    if (4 * passed < device.shared_bytes_per_cta - int64_t{sizeof(TeamScratch)} || passed == 0)
      plan.variant = choose_variant(problem, plan, columns);
  }
  choose_tiles(problem, span, granule, plan);
  plan.row_ctas = row_ctas_for(problem, plan, device);

  const bool has_two_inputs = problem.tensors.second.present();
  if (plan.streams && !plan.variant.general() && plan.run_rows == input.count &&
      plan.prologue != PrologueForm::kMaskedGate) {
    const int row_bytes = problem.width * size_in_bytes(input.dtype) * (has_two_inputs ? 2 : 1);
    plan.rows_ahead = static_cast<int>(kLookAheadBytesPerSm * device.sm_count / row_bytes);
    plan.rows_that_look_ahead = input.count - plan.rows_ahead;
  }
  plan.crowds_sms = values > kCrowdingValues * device.sm_count;
  return plan;
}

bool is_small_tensor(const RowProblem& problem) {
  // An SM reads so many in less time than two more kernels take to start.
  constexpr int64_t kMostBytes = 128 << 10;
  const auto is_one_run = [](const Rows& rows) {
    return rows.evenly_spaced() && (rows.count == 1 || rows.strides[0] == rows.width);
  };
  const RowTensors<Rows>& tensors = problem.tensors;
  const int64_t bytes = int64_t{problem.rows} * problem.width * size_in_bytes(tensors.input.dtype);
  return problem.scaling == Scaling::kTensor && bytes > 0 && bytes <= kMostBytes &&
         layout_of(problem) == RowLayout::kAligned && is_one_run(tensors.input) &&
         is_one_run(tensors.codes) && !tensors.out.present();
}

}  // namespace quantern
