// The schedule of the expert kernels, whose grid is (1, CTAs). Only the device knows how many tiles
// of pairs there are.
#pragma once

#include "device/thread.cuh"
#include "moe/problem.h"

namespace quantern {

/// A tile of pairs by a tile of channels, over all of K.
struct Item {
  ExpertTile tile;
  int channel_tile;
  int left;  ///< The CTA's items from this one on.
};

/// CTAs take items in turn, so that those of an expert run together and share its tokens and
/// weights. An item's channels are two halves: gate and up, or neighbours.
struct ItemSchedule {
  int half;
  int tile_channels;
  int channel_tiles;
  Divisor by_channel_tiles;
  Divisor by_ctas;

  ItemSchedule(const ExpertWeights& weights, int half, int ctas)
      : half(half),
        tile_channels(weights.gated() ? half : 2 * half),
        channel_tiles(ceil_div(weights.outputs(), tile_channels)),
        by_channel_tiles(channel_tiles),
        by_ctas(ctas) {}

  __device__ int part_of(int which_half) const { return tile_channels == half ? which_half : 0; }
  /// The first output of a half.
  __device__ int channel_of(int channel_tile, int which_half) const {
    return channel_tile * tile_channels + which_half * (tile_channels - half);
  }

  /// Whole warps call this together. It calls `visit(item)` for each of the CTA's items. Tiles are
  /// read one item ahead.
  template <class Visit>
  __device__ void for_each(const TileTable& table, Visit visit) const {
    const int items = uniform(*table.count) * channel_tiles;
    const int first = blockIdx.y;
    if (first >= items) return;
    int tile = by_channel_tiles.divide(first);
    int channel_tile = first - tile * channel_tiles;
    ExpertTile next = table.tiles[tile];
#pragma unroll 1
    for (int left = by_ctas.divide(items - 1 - first) + 1; left > 0; --left) {
      const Item item{{uniform(next.first), uint16_t(uniform<int>(next.expert)),
                       uint16_t(uniform<int>(next.count))},
                      channel_tile,
                      left};
      const int passed = by_channel_tiles.divide(channel_tile + gridDim.y);
      tile += passed;
      channel_tile += gridDim.y - passed * channel_tiles;
      if (left > 1) next = table.tiles[tile];
      visit(item);
    }
  }
};

}  // namespace quantern
