// Which expert each row of a grouped GEMM belongs to, for both backends.
#pragma once

#include <algorithm>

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

  /// Never names an expert that does not exist, whatever the tensors hold.
  [[nodiscard]] QUANTERN_HOST_DEVICE int expert(int pair) const {
    const int token = by_slots.divide(pair);
    const int slot = pair - token * slots;
    if (!masked && slot >= top_k) return routed_experts + slot - top_k;
    int id = ids(token, masked ? 0 : slot);
    if (masked) return slot < id ? token : kNoExpert;
    if (map != nullptr) id = id >= 0 && id < map_size ? map[id] : kNoExpert;
    return id >= 0 && id < routed_experts ? id : kNoExpert;
  }
};

/// Pairs of one expert that are multiplied together.
struct alignas(8) ExpertTile {
  int first;  ///< In the sorted order.
  uint16_t expert;
  uint16_t count;
};

/// The pairs, sorted by expert and cut into tiles.
struct TileTable {
  int* count = nullptr;
  ExpertTile* tiles = nullptr;
  int* order = nullptr;

  static constexpr int most_tiles(int pairs, int experts, int tile_tokens) {
    return std::min(pairs, experts + pairs / tile_tokens);
  }
};

}  // namespace quantern
