// Chooses a row kernel and its shape. No choice changes a result.
#pragma once

#include <algorithm>

#include "rowwise/problem.h"
#include "runtime/device.h"

namespace quantern {

inline constexpr int kMaxTeam = 1024;
/// Unless a team must hold more columns at once.
inline constexpr int kCtaThreads = 128;
/// The lanes whose chunks make up 128 consecutive columns.
inline constexpr int kOctet = kBlock / kChunk;
/// The chunks of a warp's lanes, whose squares are summed together.
inline constexpr int kSegment = kWarpSize * kChunk;
inline constexpr int kOctetBits = std::countr_zero(unsigned{kBlock});
inline constexpr int kSegmentBits = std::countr_zero(unsigned{kSegment});
/// The segments whose sums are added in one tree. A general tile is that many.
inline constexpr int kSumFanIn = 16;

/// The compiled forms of the prologues. A wide norm applies its weights in FP32, and a wide
/// Hadamard has passes over shared memory.
enum class PrologueForm { kNone, kNorm, kWideNorm, kGate, kMaskedGate, kHadamard, kWideHadamard };
inline constexpr int kPrologueForms = static_cast<int>(PrologueForm::kWideHadamard) + 1;

/// An output in its usual form: values or codes but not both, FP32 scales, groups of 128 without a
/// cap, and a static scale for each row at most.
struct RowOutput {
  Scaling scaling = Scaling::kNone;
  CodeFormat format = CodeFormat::kFp8;

  friend constexpr bool operator==(RowOutput, RowOutput) = default;
};

/// What else a kernel has compiled in. Each choice that is left to run time costs a lone warp some
/// 50 cycles, and all of them together double the instructions.
struct RowVariant {
  RowLayout layout = RowLayout::kAny;
  int chunks = 1;                   ///< That a thread holds.
  std::optional<RowOutput> output;  ///< Any, if there is none.

  /// The general variant takes everything, also rows that are wider than a tile.
  [[nodiscard]] constexpr bool general() const { return layout == RowLayout::kAny; }
  /// A full CTA leaves each thread 64 registers, and some variants need more. A gate that reduces
  /// no row never has a large team, and saying so lets its kernel ask for 48.
  [[nodiscard]] constexpr int max_team(PrologueForm prologue) const {
    if (general()) return kSumFanIn * kWarpSize;
    if (prologue == PrologueForm::kGate && output && output->scaling != Scaling::kToken)
      return kCtaThreads;
    if (chunks == 1) return kMaxTeam;
    if (!output) return 768;
    const bool heavy = output->scaling == Scaling::kStatic || prologue == PrologueForm::kGate ||
                       prologue == PrologueForm::kWideNorm;
    return heavy ? 896 : kMaxTeam;
  }
  [[nodiscard]] constexpr int max_columns(PrologueForm prologue) const {
    return max_team(prologue) * chunks * kChunk;
  }

  friend constexpr bool operator==(RowVariant, RowVariant) = default;
};

inline constexpr auto kRowVariants = [] {
  using enum Scaling;
  using enum CodeFormat;
  constexpr std::array<RowOutput, 6> kOutputs{{{kNone},
                                               {kGroup, kFp8},
                                               {kToken, kFp8},
                                               {kToken, kInt8},
                                               {kStatic, kFp8},
                                               {kStatic, kInt8}}};
  std::array<RowVariant, 3 + 3 * kOutputs.size()> variants{
      {{RowLayout::kAny}, {RowLayout::kAligned, 1}, {RowLayout::kAligned, 2}}};
  for (size_t i = 0; i < kOutputs.size(); ++i) {
    variants[3 + 3 * i] = {RowLayout::kAligned, 1, kOutputs[i]};
    variants[4 + 3 * i] = {RowLayout::kAligned, 2, kOutputs[i]};
    variants[5 + 3 * i] = {RowLayout::kRagged, 1, kOutputs[i]};
  }
  return variants;
}();

constexpr bool is_compiled(RowVariant variant, DType dtype, PrologueForm prologue) {
  using enum PrologueForm;
  if (std::ranges::count(kRowVariants, variant) == 0) return false;
  if (!variant.output)
    return variant.general() ||
           (prologue != kMaskedGate && (variant.chunks == 1 || dtype != DType::kFloat32));
  const Scaling scaling = variant.output->scaling;
  if (dtype == DType::kFloat32 || (prologue == kNone && scaling == Scaling::kNone)) return false;
  // Hadamard blocks and experts have no odd widths to speak of.
  if (variant.layout == RowLayout::kRagged) return prologue <= kGate;
  // A second chunk is for teams that must hold many columns at once.
  const bool holds_many = scaling == Scaling::kToken || prologue == kNorm ||
                          prologue == kWideNorm || prologue == kWideHadamard;
  return variant.chunks == 1 || (holds_many && prologue != kMaskedGate);
}

/// Where the warps of a team meet, in shared memory.
struct alignas(16) TeamScratch {
  float segment_sums[2 * kMaxTeam / kWarpSize + kSumFanIn];
  Extent extents[kMaxTeam / kWarpSize];
};

/// The low bits of a Hadamard block's index are mixed in registers and by shuffles. Each pass over
/// shared memory then applies one more factor, unless its order is 1. The first has stride kBlock.
struct HadamardPlan {
  int register_bits = 0;
  int first_order = 1;
  int second_order = 1;
  int second_stride = 1;
  int parts = 1;  ///< The tiles that a block is cut into. Only the general variant cuts.
};

/// Dense rows in runs, so that a kernel finds one with two 32-bit products. Strides count elements.
struct RowRuns {
  void* data = nullptr;
  uint32_t row_stride = 0;
  uint32_t run_stride = 0;

  [[nodiscard]] constexpr bool present() const { return data != nullptr; }
};

/// A team of threads takes a tile of one row. In the general variant it goes on to the other tiles
/// of a Hadamard block, or of a row that the op reduces.
struct RowPlan {
  PrologueForm prologue = PrologueForm::kNone;
  RowVariant variant;
  int team = 0;   ///< A power of two from kOctet, or a multiple of kWarpSize.
  int teams = 0;  ///< In a CTA, on successive rows.
  int lead = 0;   ///< The columns by which the first tile starts before the row, with its group.
  int tile_columns = 0;
  int team_tiles = 0;
  int column_ctas = 0;
  int row_ctas = 0;  ///< With counts, each expert has an equal share, which loops over its rows.
  int team_shared_bytes = 0;
  /// The kernel takes long enough that a large L1 gains more than sharing SMs with its neighbours.
  bool streams = false;
  /// Before its wait, a team prefetches the row that lies this far ahead, if there is one.
  int rows_ahead = 0;
  int rows_that_look_ahead = 0;
  /// The kernel takes a good part of every SM, so a GEMM could not start beside it. Its successor
  /// starts only after the wait, or several would queue up unevenly on the SMs that have room.
  bool crowds_sms = false;
  HadamardPlan hadamard;
  /// Unless the variant is general, the rows of every tensor lie in evenly spaced runs of this
  /// many.
  int run_rows = 1;
  RowTensors<RowRuns> tensors;
  RowRuns scales;
  int64_t scale_stride = 0;  ///< From one group to the next.
};

RowPlan plan_rows(const RowProblem& problem, const DeviceFacts& device);

/// Whether it has one scale, for values and codes that are each one short run of aligned vectors.
bool is_small_tensor(const RowProblem& problem);

}  // namespace quantern
