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

double quantizer_microseconds(const GemmShape& shape) {
  return shape.follows_quantizer ? kQuantizerKernel : 0;
}

double weight_microseconds(const GemmShape& shape, const DeviceFacts& device) {
  constexpr double kAchievedShare = 0.94;
  return 1.0 * shape.channels * shape.k_blocks * shape.format.channel_bytes /
         (kAchievedShare * device.dram_bytes_per_microsecond);
}

/// The FP32 sums that each CTA of a cluster sends to the others.
double exchanged_kilobytes(int tokens, int channels, int splits) {
  return 4.0 * tokens * channels * (splits - 1) / splits / 1024;
}

double waves_of(const DecodeTiling& tiling, const GemmShape& shape, const DeviceFacts& device) {
  return ceil_div(DecodeSchedule(tiling, shape.tokens, shape.channels).tiles(),
                  device.resident_clusters[tiling.splits]);
}

/// Whether the weights have 8 bits rather than 4, which takes more instructions.
bool has_bytes(OperandFormat format) { return format.channel_bytes >= kBlock; }

double weight_only_decode(const DecodeTiling& tiling, const GemmShape& shape,
                          const DeviceFacts& device) {
  constexpr double kLaunchAndStore = 1.57;
  // A step, for each warpgroup or, if that is longer, for a lone one.
  constexpr double kStep = 0.081;
  constexpr double kDequantize = 0.079;
  constexpr double kDequantizeBytes = 0.012;
  constexpr double kMultiplyColumn = 1.55e-3;
  constexpr double kLoneStep = 0.229;
  constexpr double kLoneColumn = 1.12e-3;
  constexpr double kStepsAfterLastLoad = 1.31;
  constexpr double kKilobyteIntoOneSm = 8.3e-3;
  constexpr double kAwqBlock = 0.071;
  constexpr double kStackedBlock = 0.048;
  constexpr double kStoreOutput = 0.143e-3;
  constexpr double kCluster = 0.26;
  constexpr double kClusterCta = 0.051;
  constexpr double kExchangeKilobyte = 0.011;
  constexpr double kPreloading = 0.1;
  constexpr double kWave = 1.66;
  constexpr double kHiddenWave = 0.42;

  const double waves = waves_of(tiling, shape, device);
  const double steps = waves * tiling.steps(shape.k_blocks);
  const int columns = tiling.columns();
  const double dequantize = kDequantize + (has_bytes(shape.format) ? kDequantizeBytes : 0);
  const double step =
      std::max(kStep + tiling.warpgroups() * (dequantize + kMultiplyColumn * columns),
               kLoneStep + kLoneColumn * columns);
  double loads =
      (tiling.step_weight_bytes() + tiling.step_token_bytes()) / 1024.0 * kKilobyteIntoOneSm;
  if (shape.format.kind == WeightKind::kAwq) loads += tiling.blocks_per_step() * kAwqBlock;

  const int tokens = std::max(tiling.tokens, 8);
  double total = kLaunchAndStore +
                 soft_maximum(weight_microseconds(shape, device), steps * step, steps * loads) +
                 kStepsAfterLastLoad * step + kStackedBlock * tiling.stacked_blocks +
                 waves * tiling.channels * tokens * kStoreOutput +
                 (waves - 1) * (tiling.fits_twice() ? kHiddenWave : kWave);
  if (tiling.splits > 1) {
    total += kCluster + kClusterCta * tiling.splits +
             kExchangeKilobyte * exchanged_kilobytes(tokens, tiling.channels, tiling.splits);
  }
  return tiling.fits_twice() && preloads_beside_predecessor(tiling, shape, device)
             ? total - kPreloading
             : total;
}

double direct_decode(const DecodeTiling& tiling, const GemmShape& shape,
                     const DeviceFacts& device) {
  constexpr double kLaunchAndStore = 1.21;
  constexpr double kBytesIntoOneSm = 51e3;  // Per microsecond, with the window's worth in flight.
  constexpr double kStep = 0.2;
  constexpr double kQuantizeGroup = 0.0185;
  constexpr double kSurveyGroup = 0.008;
  constexpr double kLoadGroup = 0.0006;
  constexpr double kWidestVariant = 0.2;
  constexpr double kExtraWarpgroup = 0.15;
  constexpr double kCluster = 0.12;
  constexpr double kClusterCta = 0.038;
  constexpr double kExchangeKilobyte = 0.085;

  const double waves = waves_of(tiling, shape, device);
  const int steps = tiling.steps(shape.k_blocks);
  const double blocks = steps * tiling.blocks_per_step();
  const double groups = blocks * tiling.tokens;
  const double streaming = std::max(weight_microseconds(shape, device),
                                    waves * blocks * tiling.channels * kBlock / kBytesIntoOneSm);
  // A token's scale takes a look at all of its row, whatever the CTA's part of K.
  const double surveyed = shape.format.scales_totals() ? 1.0 * shape.k_blocks * tiling.tokens : 0;
  const double quantizing = tiling.quantizes
                                ? waves * (groups * kQuantizeGroup + surveyed * kSurveyGroup)
                                : quantizer_microseconds(shape);

  double total = kLaunchAndStore +
                 soft_maximum(kFirstByteLatency + streaming, quantizing + waves * steps * kStep);
  if (!tiling.quantizes) {
    total += groups * kLoadGroup + std::max(tiling.warpgroups() - 2, 0) * kExtraWarpgroup;
  }
  if (tiling.columns() == tiling.format.max_decode_columns()) total += kWidestVariant;
  if (tiling.splits > 1) {
    total += kCluster + kClusterCta * tiling.splits +
             kExchangeKilobyte *
                 exchanged_kilobytes(std::max(tiling.tokens, 8), tiling.channels, tiling.splits);
  }
  return total;
}

}  // namespace

bool preloads_beside_predecessor(const DecodeTiling& tiling, const GemmShape& shape,
                                 const DeviceFacts& device) {
  constexpr int64_t kMostBytes = int64_t{150} * 1024;
  const int tiles = DecodeSchedule(tiling, shape.tokens, shape.channels).tiles();
  const int resident = device.resident_clusters[tiling.splits];
  // Larger clusters double up on some SMs. With few tiles, there are free SMs anyway.
  return tiling.splits <= 2 && tiles <= resident && 2 * tiles > resident &&
         int64_t{tiling.steps(shape.k_blocks)} *
                 (tiling.step_weight_bytes() + tiling.step_token_bytes()) <=
             kMostBytes;
}

double estimate_microseconds(const DecodeTiling& tiling, const GemmShape& shape,
                             const DeviceFacts& device) {
  return shape.format.in_registers() ? weight_only_decode(tiling, shape, device)
                                     : direct_decode(tiling, shape, device);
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
  const double overlapped = shape.tokens <= kMmaRows ? quantizer_microseconds(shape) : 0;

  double total = kLaunch + quantizer_microseconds(shape) - overlapped +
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

double estimate_microseconds(const PackedPrefillTiling& tiling, const GemmShape& shape,
                             const DeviceFacts& device) {
  constexpr double kLaunch = 1.72;
  // A block, for each warpgroup.
  constexpr double kDequantize = 0.22;
  constexpr double kDequantizeBytes = 0.011;
  constexpr double kMultiplyToken = 2.38e-3;
  constexpr double kStoreOutput = 0.05e-3;

  const PackedPrefillTile tile = tiling.tile();
  const double tiles =
      std::ceil(1.0 * shape.tokens / tile.tokens) * ceil_div(shape.channels, tile.channels);
  const double waves = std::ceil(tiles / device.sm_count);
  const double dequantize = kDequantize + (has_bytes(shape.format) ? kDequantizeBytes : 0);
  const double block =
      std::pow(std::pow(dequantize, 4) + std::pow(kMultiplyToken * tile.tokens, 4), 0.25);
  const double math = waves * shape.k_blocks * tile.channels / kMmaRows * block;
  return kLaunch + soft_maximum(weight_microseconds(shape, device), math) +
         waves * tile.tokens * tile.channels * kStoreOutput;
}

}  // namespace quantern
