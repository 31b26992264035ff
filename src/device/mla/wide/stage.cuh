// The stages through which the wide MLA kernel's warps pass queries, tokens and weights.
//
// A stage has a tile's octets of 16-bit tokens, each followed by its softmax weights for all rows.
// A piece starts with a stage that has no tokens, through which the score warps load its queries.
//
// A stage's barriers complete in turn: `full` by the loaders, `scored` and then `granted` by the
// score warps, and `empty` by the value warps.
#pragma once

#include "device/mla/octets.cuh"
#include "device/mla/output.cuh"

namespace quantern {

using WideOctet = Octet<kBlock>;
inline constexpr int kWideOctets = kWideTile.tokens / kOctet;
inline constexpr int kWideOctetBytes = WideOctet::kBytes + kWideTile.rows * kOctet * 2;
inline constexpr int kWeightsPart = kEntryParts;

inline constexpr int kQueryPartBytes = kWideTile.rows * kBlock;

inline constexpr int kValueWarps = 8;
inline constexpr int kScoreWarps = 4;
inline constexpr int kOwnOctets = 2;  ///< Of a loader warp. The last of their warpgroup has none.
inline constexpr int kLoaderWarps = kWideOctets / kOwnOctets;
inline constexpr int kWideThreads = (kValueWarps + kScoreWarps) * kWarpSize + kWarpgroupSize;

struct StageControl {
  uint64_t full;
  uint64_t empty;
  uint64_t scored;
  uint64_t granted;  ///< The value warps may have the tensor cores.
  union {
    int sequence;     ///< In the first stage.
    int tokens_left;  ///< Of the sequence, from this tile on.
  };
  int is_last;     ///< Of the piece.
  PieceRows rows;  ///< None after the CTA's last piece.
  /// For each row, what a tile shrinks the earlier values by.
  float factors[kWideTile.rows];
  RowEnd ends[kWideTile.rows];  ///< With the last tile.
};

template <int kStages, int kQueryPartsInRegisters>
class StageRing : public Ring {
 public:
  /// These parts of the queries move on to registers. The others have shared memory of their own.
  static constexpr int kRegisterParts = kQueryPartsInRegisters;
  static constexpr int kStageBytes = kWideOctets * kWideOctetBytes;
  /// Shared memory has the stages, the last parts of the queries, and the control records.
  static constexpr int kQueries = kStages * kStageBytes;
  static constexpr int kControls = kQueries + (kEntryParts - kRegisterParts) * kQueryPartBytes;
  static constexpr int kEnd = kControls + kStages * sizeof(StageControl);

  __device__ StageRing() : Ring({kStages, 0, kStageBytes, kControls, sizeof(StageControl)}) {}

  /// The first warps call this, and a barrier publishes the result.
  __device__ static void initialize(int warp, bool paired) {
    if (warp >= kStages || !cute::elect_one_sync()) return;
    StageControl& control = shared_at<StageControl>(shared_address(kControls))[warp];
    Barrier::init(&control.full, kLoaderWarps * kLoaderArrivals);
    Barrier::init(&control.scored, kScoreWarps);
    Barrier::init(&control.granted, 1);
    Barrier::init(&control.empty, paired ? 2 * kValueWarps : kValueWarps);
    cutlass::arch::fence_barrier_init();
  }

  __device__ StageControl& control() const { return *shared_at<StageControl>(full_address()); }
  __device__ SharedAddress granted_address() const {
    return full_address() + offsetof(StageControl, granted);
  }
  __device__ void wait_granted() const { wait_full(offsetof(StageControl, granted)); }
  __device__ void wait_scored() const { wait_full(offsetof(StageControl, scored)); }

  __device__ SharedAddress part(int octet, int index) const {
    return codes() + octet * kWideOctetBytes + index * WideOctet::kPartBytes;
  }

  /// As [row][128 bytes], swizzled.
  __device__ SharedAddress query_part(int index) const {
    return (index < kRegisterParts ? codes()
                                   : shared_address(kQueries - kRegisterParts * kQueryPartBytes)) +
           index * kQueryPartBytes;
  }
};

}  // namespace quantern
