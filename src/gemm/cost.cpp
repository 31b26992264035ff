#include "gemm/cost.h"

#include <cmath>

#include "gemm/schedule.h"

namespace quantern {
namespace {

constexpr double kQuantizerKernel = 1.45;
constexpr double kFirstByteLatency = 0.59;

/// Limits that apply at once overlap, but not perfectly.
double soft_maximum(double a, double b, double c = 0) {
  return std::cbrt(a * a * a + b * b * b + c * c * c);
}

double weight_microseconds(const GemmShape& shape, const DeviceFacts& device) {
  constexpr double kAchievedShare = 0.94;
  return 1.0 * shape.channels * shape.k_blocks * kBlock /
         (kAchievedShare * device.dram_bytes_per_microsecond);
}

/// The FP32 sums that each CTA of a cluster sends to the others.
double exchanged_kilobytes(int tokens, int channels, int splits) {
  return 4.0 * tokens * channels * (splits - 1) / splits / 1024;
}

}  // namespace

double estimate_microseconds(const DecodeTiling& tiling, const GemmShape& shape,
                             const DeviceFacts& device) {
  constexpr double kLaunchAndStore = 1.21;
  constexpr double kBytesIntoOneSm = 51e3;  // Per microsecond, with the window's worth in flight.
  constexpr double kStep = 0.2;
  constexpr double kQuantizeGroup = 0.0185;
  constexpr double kLoadGroup = 0.0006;
  constexpr double kWidestVariant = 0.2;
  constexpr double kExtraWarpgroup = 0.15;
  constexpr double kCluster = 0.12;
  constexpr double kClusterCta = 0.038;
  constexpr double kExchangeKilobyte = 0.085;

  const double waves = ceil_div(DecodeSchedule(tiling, shape.tokens, shape.channels).tiles(),
                                device.resident_clusters[tiling.splits]);
  const int steps = tiling.steps(shape.k_blocks);
  const double blocks = steps * tiling.blocks_per_step();
  const double groups = blocks * tiling.tokens;
  const double streaming = std::max(weight_microseconds(shape, device),
                                    waves * blocks * tiling.channels * kBlock / kBytesIntoOneSm);
  const double quantizing = tiling.quantizes ? waves * groups * kQuantizeGroup : kQuantizerKernel;

  double total = kLaunchAndStore +
                 soft_maximum(kFirstByteLatency + streaming, quantizing + waves * steps * kStep);
  if (!tiling.quantizes) {
    total += groups * kLoadGroup + std::max(tiling.warpgroups() - 2, 0) * kExtraWarpgroup;
  }
  if (tiling.variant().columns == kMaxDecodeColumns) total += kWidestVariant;
  if (tiling.splits > 1) {
    total += kCluster + kClusterCta * tiling.splits +
             kExchangeKilobyte *
                 exchanged_kilobytes(std::max(tiling.tokens, 8), tiling.channels, tiling.splits);
  }
  return total;
}

double estimate_microseconds(const PrefillTiling& tiling, const GemmShape& shape,
                             const DeviceFacts& device) {
  constexpr double kLaunch = 1.37;
  constexpr double kCycle = 0.548e-3;
  constexpr int kLeastCyclesPerBlock = 205;
  constexpr double kSharedWeightsSlowdown = 1.17;
  // Neighbouring SMs that load the same weights share those requests; the splits of a tile do not.
  constexpr double kL2Megabyte = 0.054;
  constexpr double kL2MegabyteWhenSplit = 0.093;
  constexpr double kStoreOutput = 0.07e-3;
  constexpr double kRoundsSlowdown = 1.15;
  constexpr double kJoinWarpgroupsChannel = 0.002;
  constexpr double kClusterCta = 0.11;
  constexpr double kExchangeKilobyte = 0.037;

  const PrefillTile tile = tiling.tile();
  const double tiles =
      PrefillSchedule(tiling, shape.tokens, shape.channels, shape.n_offset).tiles();
  const double waves = std::ceil(tiles / device.resident_clusters[tiling.splits]);
  // Shared memory moves a 128-byte row a cycle: TMA writes each once, and each wgmma reads its own.
  const int loaded_rows = std::min(tile.tokens, shape.tokens) + tile.channels;
  const int read_rows = tile.tokens / kMmaRows * (kMmaRows + tile.channels);
  const double math = waves * ceil_div(shape.k_blocks, tiling.splits) * kCycle *
                      std::max(loaded_rows + read_rows, kLeastCyclesPerBlock);
  const double streaming = weight_microseconds(shape, device) *
                           (shape.tokens > tile.tokens ? kSharedWeightsSlowdown : 1.0);
  const double l2 = tiles * shape.k_blocks * loaded_rows * kBlock / 1e6 *
                    (tiling.splits > 1 ? kL2MegabyteWhenSplit : kL2Megabyte);
  // With one row of tiles, the quantizer's time is time for the weights to arrive.
  const double overlapped = shape.tokens <= kMmaRows ? kQuantizerKernel : 0;

  double total = kLaunch + kQuantizerKernel - overlapped +
                 soft_maximum(kFirstByteLatency + streaming, overlapped + math, l2) +
                 waves * tile.tokens * tile.channels * kStoreOutput *
                     (tile.store_rounds > 1 ? kRoundsSlowdown : 1.0);
  if (tiling.splits > 1) {
    total += kClusterCta * tiling.splits +
             kExchangeKilobyte * exchanged_kilobytes(tile.tokens, tile.channels, tiling.splits);
  }
  if (tile.k_groups() > 1) total += tile.channels * kJoinWarpgroupsChannel;
  return total;
}

}  // namespace quantern
