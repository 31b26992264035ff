// Which expert each row of a grouped GEMM belongs to, for both backends.
#pragma once

#include <algorithm>
#include <array>

#include "numerics/divisor.h"
#include "runtime/rows.h"

namespace quantern {

inline constexpr int kNoExpert = -1;

/// A pair is a token with one of its slots: its top-k choices, and then the shared experts. In the
/// masked form the "tokens" are experts instead, and the slots their rows.
struct Routing {
  int pairs = 0;
  int top_k = 0;
  int slots = 1;
  Divisor by_slots{1};
  int experts = 0;
  int routed_experts = 0;  ///< The others are shared.
  bool masked = false;
  int map_size = 0;
  const int32_t* map = nullptr;
  IndexMatrix ids;  ///< [tokens, top_k], or the masked form's counts as a column.

  /// The experts of every `step`-th pair from `first` on, and kNoExpert from `end` on. None is
  /// named that does not exist, whatever the tensors hold. The loads of all are in flight together.
  template <int kCount>
  QUANTERN_HOST_DEVICE void experts_of(int (&found)[kCount], int first, int step,
                                       int end) const {  // NOLINT(*-c-arrays)
    std::array<int64_t, kCount> given{};
    for_each_pair<kCount>(first, step, end, [&](int i, int token, int slot) {
      if (masked || slot < top_k) given[i] = ids(token, masked ? 0 : slot);
    });
    if (map != nullptr) {
      for (int64_t& id : given) id = id >= 0 && id < map_size ? map[id] : kNoExpert;
    }
    for (int& expert : found) expert = kNoExpert;
    for_each_pair<kCount>(first, step, end, [&](int i, int token, int slot) {
      if (masked) {
        if (slot < given[i]) found[i] = token;
      } else if (slot >= top_k) {
        found[i] = routed_experts + slot - top_k;
      } else if (given[i] >= 0 && given[i] < routed_experts) {
        found[i] = static_cast<int>(given[i]);
      }
    });
  }

  [[nodiscard]] QUANTERN_HOST_DEVICE int expert(int pair) const {
    int found[1];  // NOLINT(*-c-arrays)
    experts_of(found, pair, 1, pairs);
    return found[0];
  }

 private:
  template <int kCount, class Visit>
  QUANTERN_HOST_DEVICE void for_each_pair(int pair, int step, int end, Visit visit) const {
    QUANTERN_UNROLL
    for (int i = 0; i < kCount; ++i, pair += step) {
      const int token = by_slots.divide(pair);
      if (pair < end) visit(i, token, pair - token * slots);
    }
  }
};

/// Pairs of one expert that are multiplied together.
struct alignas(8) ExpertTile {
  int first;  ///< In the sorted order.
  uint16_t expert;
  uint16_t count;
};

/// The pairs, sorted by expert and cut into tiles. There is always a tile, if only an empty one.
struct TileTable {
  int* count = nullptr;
  ExpertTile* tiles = nullptr;
  int* order = nullptr;

  static constexpr int most_tiles(int pairs, int experts, int tile_tokens) {
    return std::min(pairs, experts + pairs / tile_tokens);
  }
};

}  // namespace quantern
