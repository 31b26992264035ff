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

/// AWQ's codes are transposed first, and 8-bit ones with groups take the most instructions.
bool dequantizes_slowly(OperandFormat format) {
  return format.kind == WeightKind::kAwq || format.channel_bytes > kBlock;
}

/// A warpgroup's K block, where dequantizing and many columns' products share an SM.
double wide_block_microseconds(OperandFormat format, int columns) {
  constexpr double kDequantize = 0.22;
  constexpr double kDequantizeBytes = 0.011;
  constexpr double kDequantizeSlowly = 0.07;
  constexpr double kMultiplyColumn = 2.38e-3;
  const double dequantize = kDequantize + (format.has_bytes() ? kDequantizeBytes : 0) +
                            (dequantizes_slowly(format) ? kDequantizeSlowly : 0);
  const double multiply = kMultiplyColumn * columns;
  return std::sqrt(std::hypot(dequantize * dequantize, multiply * multiply));
}

/// L2's time to serve every tile its tokens. SMs near each other share such requests, if few tiles
/// of tokens take turns among them.
double token_microseconds(const DecodeTiling& tiling, const GemmShape& shape) {
  constexpr int kMostSharedTiles = 8;
  constexpr double kSharedMegabyte = 0.068;
  constexpr double kMegabyte = 0.123;
  constexpr double kStraddling = 1.36;
  const bool shared = tiling.splits > 1 || shape.tokens <= kMostSharedTiles * tiling.tokens;
  const double megabytes = 1e-6 * DecodeSchedule(tiling, shape.tokens, shape.channels).tiles() *
                           shape.k_blocks * tiling.step_token_bytes() / tiling.blocks_per_step();
  return megabytes * (shared ? kSharedMegabyte : kMegabyte) * (shape.straddles ? kStraddling : 1);
}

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
  constexpr double kSlowStep = 1.15;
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
  const double dequantize = kDequantize + (shape.format.has_bytes() ? kDequantizeBytes : 0);
  const double narrow_step =
      std::max(kStep + tiling.warpgroups() * (dequantize + kMultiplyColumn * columns),
               kLoneStep + kLoneColumn * columns);
  const double wide_step =
      columns > kSaturatingColumns
          ? tiling.warpgroups() * wide_block_microseconds(shape.format, columns)
          : 0;
  const double step =
      std::max(narrow_step * (dequantizes_slowly(shape.format) ? kSlowStep : 1), wide_step);
  double loads =
      (tiling.step_weight_bytes() + tiling.step_token_bytes()) / 1024.0 * kKilobyteIntoOneSm;
  if (shape.format.kind == WeightKind::kAwq) loads += tiling.blocks_per_step() * kAwqBlock;

  const int tokens = std::max(tiling.tokens, 8);
  double total = kLaunchAndStore +
                 soft_maximum(weight_microseconds(shape, device), steps * step,
                              std::max(steps * loads, token_microseconds(tiling, shape))) +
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

/// What one wave of CTAs takes to quantize their tokens.
double in_kernel_quantizing_microseconds(const DecodeTiling& tiling, const GemmShape& shape,
                                         bool static_scale) {
  constexpr double kQuantizeGroup = 0.0185;
  constexpr double kStaticScale = 0.6;
  constexpr double kSurvey = 1.5;
  constexpr double kSurveyGroup = 0.008;

  const double encoding =
      kQuantizeGroup * tiling.steps(shape.k_blocks) * tiling.blocks_per_step() * tiling.tokens;
  if (!shape.format.scales_totals()) return encoding;
  // As measured, the fixed costs come in with the second token and then level off.
  const double fixed_share = 1 - 1.0 / tiling.tokens;
  if (static_scale) return encoding + fixed_share * kStaticScale;
  // A token's scale takes a look at all of its row, whatever the CTA's part of K.
  return encoding + fixed_share * kSurvey + kSurveyGroup * shape.k_blocks * tiling.tokens;
}

double direct_decode(const DecodeTiling& tiling, const GemmShape& shape, const DeviceFacts& device,
                     bool static_scale = false) {
  constexpr double kLaunchAndStore = 1.21;
  constexpr double kBytesIntoOneSm = 51e3;  // Per microsecond, with the window's worth in flight.
  constexpr double kStep = 0.2;
  constexpr double kSerialBlock = 0.075;
  constexpr double kLoadGroup = 0.0006;
  constexpr double kWidestVariant = 0.2;
  constexpr double kExtraWarpgroup = 0.15;
  constexpr double kCluster = 0.12;
  constexpr double kClusterCta = 0.038;
  constexpr double kExchangeKilobyte = 0.085;

  const double waves = waves_of(tiling, shape, device);
  const int steps = tiling.steps(shape.k_blocks);
  const double step = kStep + (tiling.serial_blocks - 1) * kSerialBlock;
  const double blocks = steps * tiling.blocks_per_step();
  const double groups = blocks * tiling.tokens;
  const double streaming = std::max(weight_microseconds(shape, device),
                                    waves * blocks * tiling.channels * kBlock / kBytesIntoOneSm);
  const double quantizing =
      tiling.quantizes ? waves * in_kernel_quantizing_microseconds(tiling, shape, static_scale)
                       : quantizer_microseconds(shape);

  double total = kLaunchAndStore +
                 soft_maximum(kFirstByteLatency + streaming, quantizing + waves * steps * step);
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

/// The terms of the prefill kernel for direct kinds.
struct PrefillCosts {
  double launch;
  double cycle;
  int least_cycles_per_block;
  /// How much slower weights stream for several rows of tiles, and for each doubling of those.
  double shared_weights;
  double shared_weights_doubling;
  /// Neighbouring SMs that load the same weights share those requests; the splits of a tile do not.
  double l2_megabyte;
  double l2_megabyte_when_split;
  double store_output;
  double rounds_slowdown;
  double join_warpgroups_channel;
  double cluster_cta;
  double exchange_kilobyte;
};

/// What L2 takes in addition, for rows that straddle cache lines.
constexpr double kStraddlingMegabyte = 0.1;

constexpr PrefillCosts kWithBlockScales{.launch = 1.37,
                                        .cycle = 0.548e-3,
                                        .least_cycles_per_block = 205,
                                        .shared_weights = 0.17,
                                        .shared_weights_doubling = 0,
                                        .l2_megabyte = 0.054,
                                        .l2_megabyte_when_split = 0.093,
                                        .store_output = 0.07e-3,
                                        .rounds_slowdown = 1.15,
                                        .join_warpgroups_channel = 0.002,
                                        .cluster_cta = 0.11,
                                        .exchange_kilobyte = 0.037};
constexpr PrefillCosts kWithoutBlockScales{.launch = 0.94,
                                           .cycle = 0.44e-3,
                                           .least_cycles_per_block = 260,
                                           .shared_weights = 0,
                                           .shared_weights_doubling = 0.1,
                                           .l2_megabyte = 0.033,
                                           .l2_megabyte_when_split = 0.09,
                                           .store_output = 0.11e-3,
                                           .rounds_slowdown = 1.34,
                                           .join_warpgroups_channel = 0.0053,
                                           .cluster_cta = 0.097,
                                           .exchange_kilobyte = 0.02};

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
  const PrefillCosts& costs =
      shape.format.kind == WeightKind::kBlockFp8 ? kWithBlockScales : kWithoutBlockScales;
  const PrefillTile tile = tiling.tile();
  const double tiles =
      PrefillSchedule(tiling, shape.tokens, shape.channels, shape.n_offset).tiles();
  const double waves = std::ceil(tiles / device.resident_clusters[tiling.splits]);
  // Shared memory moves a 128-byte row a cycle: TMA writes each once, and each wgmma reads its own.
  const int loaded_rows = std::min(tile.tokens, shape.tokens) + tile.channels;
  const int read_rows = tile.tokens / kMmaRows * (kMmaRows + tile.channels);
  const double math = waves * ceil_div(shape.k_blocks, tiling.splits) * costs.cycle *
                      std::max(loaded_rows + read_rows, costs.least_cycles_per_block);
  const int rows = ceil_div(shape.tokens, tile.tokens);
  const double streaming =
      weight_microseconds(shape, device) *
      (1 + (rows > 1 ? costs.shared_weights : 0) + costs.shared_weights_doubling * std::log2(rows));
  const double l2_megabyte = tiling.splits > 1 ? costs.l2_megabyte_when_split : costs.l2_megabyte;
  // A quantizer pads the rows of its codes.
  const int straddling_rows = shape.follows_quantizer ? tile.channels : loaded_rows;
  const double l2 =
      tiles * shape.k_blocks * kBlock / 1e6 *
      (loaded_rows * l2_megabyte + (shape.straddles ? straddling_rows * kStraddlingMegabyte : 0));
  // With one row of tiles, the quantizer's time is time for the weights to arrive.
  const double overlapped = shape.tokens <= kMmaRows ? quantizer_microseconds(shape) : 0;

  double total = costs.launch + quantizer_microseconds(shape) - overlapped +
                 soft_maximum(kFirstByteLatency + streaming, overlapped + math, l2) +
                 waves * tile.tokens * tile.channels * costs.store_output *
                     (tile.store_rounds > 1 ? costs.rounds_slowdown : 1.0);
  if (tiling.splits > 1) {
    total +=
        costs.cluster_cta * tiling.splits +
        costs.exchange_kilobyte * exchanged_kilobytes(tile.tokens, tile.channels, tiling.splits);
  }
  if (tile.k_groups() > 1) total += tile.channels * costs.join_warpgroups_channel;
  return total;
}

double estimate_microseconds(const PackedPrefillTiling& tiling, const GemmShape& shape,
                             const DeviceFacts& device) {
  constexpr double kLaunch = 1.72;
  constexpr double kStoreOutput = 0.05e-3;

  const PackedPrefillTile tile = tiling.tile();
  const double tiles =
      std::ceil(1.0 * shape.tokens / tile.tokens) * ceil_div(shape.channels, tile.channels);
  const double waves = std::ceil(tiles / device.sm_count);
  const double block = wide_block_microseconds(shape.format, tile.tokens);
  const double math = waves * shape.k_blocks * tile.channels / kMmaRows * block;
  return kLaunch + soft_maximum(weight_microseconds(shape, device), math) +
         waves * tile.tokens * tile.channels * kStoreOutput;
}

double estimate_with_static_scale(const DecodeTiling& tiling, const GemmShape& shape,
                                  const DeviceFacts& device) {
  return direct_decode(tiling, shape, device, true);
}

}  // namespace quantern
