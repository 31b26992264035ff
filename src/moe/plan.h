// How the expert kernels divide their work. A pure function of the shape and the device.
#pragma once

#include "gemm/prefill_tiling.h"
#include "moe/problem.h"
#include "runtime/device.h"

namespace quantern {

inline constexpr int kExpertMathWarps = 8;
inline constexpr int kExpertLoaderWarps = 2;
/// Up to this many pairs, each CTA of the swapped kernel sorts them for itself.
inline constexpr int kMaxLocalPairs = 1024;
/// Up to this many tokens in a tile, the swapped kernel quantizes them itself.
inline constexpr int kMaxQuantizedColumns = 16;
/// Up to this many, a lone wave shares its SMs with the next kernel.
inline constexpr int kMaxSharingColumns = 16;
/// Up to this many, the warpgroups may take turns at K.
inline constexpr int kMaxKGroupColumns = 16;
/// Up to this many, an SM has the registers for two CTAs.
inline constexpr int kMaxDoubledColumns = 32;
/// The tile of the unswapped kernel, among kPrefillTiles.
inline constexpr int kExpertPrefillVariant = kPrefillTiles.size() - 1;

/// What both GEMMs of a layer have in common.
struct ExpertPlan {
  int tile_tokens = 0;
  /// Channels take wgmma's rows. Otherwise tokens do, as in the direct prefill kernel.
  bool swapped = true;
  bool quantizes = false;    ///< The GEMMs take 16-bit tokens for FP8 weights.
  bool finds_tiles = false;  ///< They need no kernel to sort the pairs.
};

struct ExpertRequest {
  bool packed = false;
  int pairs = 0;
  int tokens = 0;   ///< No expert usually has more pairs.
  double load = 0;  ///< The pairs of an average expert.
  bool may_quantize = false;
  bool per_channel = false;
  int width = 0;  ///< The larger of the two GEMMs.
  bool batch_invariant = false;
  bool portable = false;
};

ExpertPlan plan_experts(const ExpertRequest& request);

/// Those that are likely to have a pair.
double busy_experts(const Routing& routing, double load);

/// One launch of the swapped kernel. Persistent CTAs take items: a tile of pairs by a tile of
/// channels, over all of K.
struct SwappedTiling {
  ExpertPlan plan;
  int half = 0;  ///< An item has twice this many channels: gate and up, or neighbours.
  /// With 1, each warpgroup takes a half. With 2, each takes both, in every other stage.
  int k_groups = 1;
  int stages = 0;
  int window = 0;        ///< Each loader's stages in flight; see DecodeTiling::window_steps.
  int release_lead = 0;  ///< A successor that shares the SM starts when so many stages are left.
  int shared_bytes = 0;
  int ctas = 0;
  bool shares_sm = false;  ///< With a CTA of the kernel before or after.
  /// FP8 sums keep all their bits, and so round unlike those of the unswapped kernel.
  bool widens = false;

  [[nodiscard]] constexpr int tile_channels(const ExpertWeights& weights) const {
    return weights.gated() ? half : 2 * half;
  }
};

SwappedTiling plan_swapped(const ExpertPlan& plan, const ExpertGemm& gemm,
                           const ExpertRequest& request, const DeviceFacts& device);

struct SwappedLayout {
  /// Of a token in the staging: both halves, and padding that spreads tokens over the banks.
  static constexpr int kStagingPitch = 2 * 2 * kMmaRows + 16;

  /// A stage has weights and then tokens. Its control record has the barriers of both, and for FP8
  /// a scale for each token and then one for each math warp's weights.
  RingLayout weights;
  RingLayout tokens;
  int staging = 0;
  int partial_totals = 0;  ///< Those of the second K group: [value][thread].
  int peaks = 0;           ///< Where tokens are quantized whole: [2 items][token][loader warp].
  // Of a kernel that sorts.
  int counters = 0;
  int pair_experts = 0;
  int order = 0;
  int tiles = 0;
  int tile_count = 0;
  int bytes = 0;

  SwappedLayout(const SwappedTiling& tiling, const ExpertGemm& gemm);
};

/// The shared memory that sorting takes, besides its results.
constexpr int sort_counter_bytes(int experts) { return 8 * (experts + 2 * kWarpSize); }

}  // namespace quantern
