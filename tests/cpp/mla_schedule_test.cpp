#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <set>
#include <vector>

#include "mla/schedule.h"

namespace quantern {
namespace {

/// Each worker's pieces, as it finds them without skipping ahead.
struct Batch {
  std::vector<int32_t> lengths;
  MlaProblem problem;
  MlaPlan plan;
  std::vector<std::vector<Piece>> by_worker;

  Batch(std::vector<int32_t> given, int rows, bool batch_invariant, int sm_count)
      : lengths(std::move(given)) {
    problem = {.lengths = {lengths.data(), 0, 1},
               .sequences = static_cast<int>(lengths.size()),
               .capacity = std::ranges::max(lengths),
               .rows = rows};
    plan = plan_mla(problem, batch_invariant, {.sm_count = sm_count, .portable = rows % 3 == 0});
    for (int worker = 0; worker < plan.workers; ++worker) {
      Stretch stretch(plan, total_cost(), plan.workers, worker);
      std::vector<Piece>& pieces = by_worker.emplace_back();
      for (Piece piece{}; stretch.next(problem, plan, plan.tile, piece);) pieces.push_back(piece);
    }
  }

  [[nodiscard]] int total_cost() const {
    int cost = 0;
    for (const int length : lengths) cost += plan.fixed_cost + plan.tile.count(length);
    return cost;
  }
};

template <class Check>
void for_random_batches(bool batch_invariant, Check check) {
  std::mt19937 random(0);
  const auto up_to = [&](double bits) {
    return static_cast<int>(std::exp2(std::uniform_real_distribution<>(0, bits)(random)));
  };
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<int32_t> lengths(up_to(9));
    const int bits = up_to(4.4);
    for (int32_t& length : lengths) length = up_to(bits) - 1;
    check(Batch(lengths, up_to(10), batch_invariant, std::array{132, 114, 6}[trial % 3]));
  }
}

void expect_every_tile_once(const Batch& batch) {
  int sequence = 0;
  int tile = 0;
  int index = 0;
  std::set<int> slots;
  for (const std::vector<Piece>& pieces : batch.by_worker) {
    for (const Piece& piece : pieces) {
      ASSERT_EQ(std::tuple(piece.sequence, piece.first_tile, piece.index),
                std::tuple(sequence, tile, index));
      ASSERT_GT(piece.end_tile, tile);
      ASSERT_LE(piece.count, kMaxWorkers);
      if (piece.count > 1) {
        ASSERT_LT(piece.first_slot + index, batch.plan.slots);
        ASSERT_TRUE(slots.insert(piece.first_slot + index).second);
      }
      tile = piece.end_tile;
      ASSERT_EQ(++index == piece.count, tile == batch.plan.tile.count(batch.lengths[sequence]));
      if (index < piece.count) continue;
      ++sequence;
      tile = index = 0;
    }
  }
  EXPECT_EQ(sequence, batch.problem.sequences);
}

TEST(MlaSchedule, GivesOutEveryTileOnceAndKeepsSlotsApart) {
  for_random_batches(false, expect_every_tile_once);
  for_random_batches(true, expect_every_tile_once);
}

TEST(MlaSchedule, BalancesTheWorkers) {
  for_random_batches(false, [](const Batch& batch) {
    for (const std::vector<Piece>& pieces : batch.by_worker) {
      int cost = -batch.plan.fixed_cost;
      for (const Piece& piece : pieces)
        cost += batch.plan.fixed_cost + piece.end_tile - piece.first_tile;
      EXPECT_LE(cost, ceil_div(batch.total_cost(), batch.plan.workers));
    }
  });
}

TEST(MlaSchedule, CutsASequenceByItsOwnLengthInTheInvariantMode) {
  const auto cuts_of_first = [](const Batch& batch) {
    std::vector<int> cuts;
    for (const std::vector<Piece>& pieces : batch.by_worker) {
      for (const Piece& piece : pieces) {
        if (piece.sequence == 0) cuts.push_back(piece.end_tile * batch.plan.tile.tokens);
      }
    }
    return cuts;
  };
  for_random_batches(true, [&](const Batch& batch) {
    EXPECT_EQ(cuts_of_first(batch),
              cuts_of_first(Batch({batch.lengths[0]}, batch.problem.rows, true, 132)));
  });
}

}  // namespace
}  // namespace quantern
