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

/// An item's channels are two halves: gate and up, or neighbours.
struct ItemSchedule {
  int half;
  int tile_channels;
  int channel_tiles;
  Divisor by_channel_tiles;
  /// A CTA takes a run of items with the same channels, so that few CTAs share those. Otherwise
  /// CTAs take turns, so that the items of an expert run together and share its tokens and weights.
  bool by_runs;

  ItemSchedule(const ExpertWeights& weights, int half, bool by_runs = false)
      : half(half),
        tile_channels(weights.gated() ? half : 2 * half),
        channel_tiles(ceil_div(weights.outputs(), tile_channels)),
        by_channel_tiles(channel_tiles),
        by_runs(by_runs) {}

  __device__ int part_of(int which_half) const { return tile_channels == half ? which_half : 0; }
  /// The first output of a half.
  __device__ int channel_of(int channel_tile, int which_half) const {
    return channel_tile * tile_channels + which_half * (tile_channels - half);
  }

  /// Of items, numbered by channels and then by pairs.
  struct Run {
    unsigned first;
    unsigned count;
  };

  __device__ Run own_run(unsigned tiles) const {
    const unsigned items = tiles * channel_tiles;
    const unsigned share = items / gridDim.y;
    const unsigned extra = items - share * gridDim.y;
    return {blockIdx.y * share + min(blockIdx.y, extra), share + (blockIdx.y < extra)};
  }

  /// Calls `visit(item)` for each of the CTA's items. Tiles are read one item ahead.
  template <class Visit>
  __device__ void for_each(const TileTable& table, Visit visit) const {
    const unsigned tiles = *table.count;
    const Run run = own_run(tiles);
    int left = run.count;
    if (left == 0) return;
    const unsigned first = by_runs ? run.first : blockIdx.y;
    int channel_tile =
        by_runs ? first / tiles : first - by_channel_tiles.divide(first) * channel_tiles;
    int tile = by_runs ? first - channel_tile * tiles : by_channel_tiles.divide(first);
    ExpertTile next = table.tiles[tile];
#pragma unroll 1
    for (; left > 0; --left) {
      const Item item{next, channel_tile, left};
      if (by_runs) {
        tile = tile + 1 < tiles ? tile + 1 : 0;
        channel_tile += tile == 0;
      } else {
        const int passed = by_channel_tiles.divide(channel_tile + gridDim.y);
        tile += passed;
        channel_tile += gridDim.y - passed * channel_tiles;
      }
      if (left > 1) next = table.tiles[tile];
      visit(item);
    }
  }
};

}  // namespace quantern
