#include "mla/schedule.h"

namespace quantern {

MlaPlan plan_mla(const MlaProblem& problem, bool batch_invariant, const DeviceFacts& device) {
  const int sm_count = device.sm_count;
  // Keeps the partial results of a sequence near 2 MB at most.
  constexpr int kInvariantRows = 2048;
  constexpr int kMostInvariantPieces = 64;

  // Narrow groups each read all tokens, but have fewer queries to load and results to merge.
  constexpr int kMostNarrowTokens = 320;
  const int narrow_groups = ceil_div(problem.rows, kNarrowTile.rows);
  const int64_t narrow_tokens =
      int64_t{problem.sequences} * problem.capacity * narrow_groups / sm_count;
  MlaPlan plan;
  if (narrow_groups > 1 && (batch_invariant || narrow_tokens > kMostNarrowTokens))
    plan.tile = device.portable ? portable_tile(problem.rows <= 32 ? 32 : 64) : kWideTile;
  const MlaTile tile = plan.tile;
  plan.groups = ceil_div(problem.rows, tile.rows);
  plan.by_groups = Divisor(plan.groups);
  plan.workers = std::clamp(sm_count / plan.groups, 1, kMaxWorkers);
  plan.fixed_cost = tile.is_wide() ? 3 : 2;
  // Leaving more idle would cost more than it saves.
  const int spare = plan.workers / 16;
  const int even = ceil_div(problem.sequences, ceil_div(problem.sequences, plan.workers)) *
                   std::max(plan.workers / problem.sequences, 1);
  plan.even_workers = even + spare >= plan.workers ? even : plan.workers;
  plan.slots = int64_t{2} * plan.workers;
  if (batch_invariant) {
    // Where the capacity limits them, pieces have their least size either way.
    plan.most_pieces = std::min({kInvariantRows / problem.rows, kMostInvariantPieces,
                                 ceil_div(tile.count(problem.capacity), kLeastInvariantTiles)});
    plan.slots = plan.most_pieces > 1 ? int64_t{problem.sequences} * plan.most_pieces : 0;
  } else if (problem.sequences <= kWarpSize) {
    // Each further sequence may round up by a worker.
    plan.dealt_workers = static_cast<float>(plan.workers - std::min(problem.sequences - 1, spare));
  }
  return plan;
}

}  // namespace quantern
