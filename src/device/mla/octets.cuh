// Brings cached tokens into shared memory by octets: 8 tokens, as nine parts of 64 columns,
// swizzled.
//
// Tokens past a sequence's end arrive as zeros, since a weight of 0 would not hide a NaN. Those on
// a page that does not exist arrive as NaN.
#pragma once

#include <cuda/ptx>

#include "device/convert.cuh"
#include "device/gemm/loader.cuh"
#include "device/mla/pieces.cuh"
#include "device/overlap.cuh"
#include "runtime/checks.h"

namespace quantern {

inline constexpr int kOctet = 8;
inline constexpr int kPartWidth = 64;
inline constexpr int kEntryParts = kEntryWidth / kPartWidth;
inline constexpr int kRopePart = kEntryParts - 1;
/// The lanes that copy a row.
inline constexpr int kRowLanes = kWarpSize / kOctet;

/// All ones are NaN in every format.
struct alignas(16) PoisonedEntry {
  uint8_t bytes[2 * kEntryWidth];

  constexpr PoisonedEntry() : bytes{} {
    for (uint8_t& byte : bytes) byte = 0xFF;
  }
};
static __device__ const PoisonedEntry kPoisonedEntry;

struct DecodeParams : MlaCall {
  bool has_map = false;
  bool paired = false;  ///< The two CTAs of a cluster each load half of the tokens, for both.
  CUtensorMap map;

  Status describe_cache() {
    const PagedCache& cache = problem.cache;
    has_map = cache.page_size() >= kOctet && cache.pages > 0;
    if (!has_map) return {};
    const int row_bytes = kPartWidth * (cache.fp8() ? 1 : 2);
    return encode_map(cache.data, 1,
                      {{row_bytes, row_bytes},
                       {cache.page_size(), kOctet, cache.entry_bytes},
                       {kEntryParts, kEntryParts, row_bytes},
                       {cache.pages, 1, cache.page_bytes}},
                      map);
  }
};

/// Which CTA has TMA move an octet.
enum class Mover { kAlone, kForBoth, kPartner };

/// A warp's octet, of which each lane knows one token. A part's rows have kRowBytes.
template <int kRowBytes>
class Octet {
 public:
  static constexpr int kPartBytes = kOctet * kRowBytes;
  static constexpr int kBytes = kEntryParts * kPartBytes;

  /// Starts the load of the page ids.
  __device__ Octet(const DecodeParams& params, const Piece& piece, int first_token)
      : params_(&params),
        token_(first_token + lane_index() / kRowLanes),
        page_(params.problem.page(piece.sequence, piece.length, token_)) {}

  /// The `index`-th 16 bytes of the lane's row in a part.
  __device__ static int place(int index) {
    return swizzled(lane_index() / kRowLanes * kRowBytes + index * kChunk, kRowBytes);
  }

  /// TMA moves an octet that lies whole on a page, and the lanes copy any other. The barrier waits
  /// for TMA's bytes. Returns whether the lanes copy.
  [[nodiscard]] __device__ bool load(const Piece& piece, SharedAddress target, uint64_t* barrier,
                                     Mover mover = Mover::kAlone) const {
    if (is_boxed()) {
      if (!cute::elect_one_sync()) return false;
      const auto hint = uint64_t(CacheHint::EVICT_FIRST);
      Barrier::expect_transaction(barrier, kBytes);
      if (mover == Mover::kAlone) {
        cute::SM90_TMA_LOAD_4D::copy(&params_->map, barrier, hint, shared_at(target), 0,
                                     first_row(), 0, page_);
      } else if (mover == Mover::kForBoth) {
        cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&params_->map, barrier, 0b11, hint,
                                               shared_at(target), 0, first_row(), 0, page_);
      }
      return false;
    }
#pragma unroll
    for (int first = 0; first < kRowBytes / kChunk; first += kRowLanes) {
      copy(piece, first, target + place(first + lane_index() % kRowLanes));
    }
    return true;
  }

  /// The lanes of a row copy four chunks of each part, from `first` on.
  __device__ void copy(const Piece& piece, int first, SharedAddress target) const {
    const PagedCache& cache = params_->problem.cache;
    const uint8_t* const source =
        (cache.has(page_) ? cache.entry(page_, token_) : kPoisonedEntry.bytes) +
        (first + lane_index() % kRowLanes) * kChunk;
#pragma unroll
    for (int part = 0; part < kEntryParts; ++part)
      copy_chunk(target + part * kPartBytes, source + part * kRowBytes,
                 token_ < piece.length.tokens);
  }

 private:
  __device__ bool is_boxed() const {
    return params_->has_map && __all_sync(~0U, params_->problem.cache.has(page_));
  }
  __device__ int first_row() const {
    return token_ & -kOctet & (params_->problem.cache.page_size() - 1);
  }

  const DecodeParams* params_;
  int token_;
  int page_;
};

/// Before it loads tokens up to `end`. The promise about weights leaves out the new ones.
__device__ __forceinline__ void await_tokens(const MlaProblem& problem, const Piece& piece,
                                             int end) {
  if (end > piece.length.tokens - problem.query_tokens) await_inputs();
}

/// For a whole warp, whose accesses to a stage then precede the barrier's completion.
__device__ __forceinline__ void arrive_as_warp(uint64_t* barrier) {
  __syncwarp();
  LocalRelease{}(barrier);
}

/// What a loader warp counts for on a stage's `full` barrier: itself, and each lane's copies.
inline constexpr int kLoaderArrivals = 1 + kWarpSize;

/// For a whole loader warp. The barrier then still waits for any copies of its lanes.
__device__ __forceinline__ void arrive_as_loader(uint64_t* barrier, bool lanes_copy) {
  if (lanes_copy) cutlass::arch::cpasync_barrier_arrive_noinc(barrier);
  __syncwarp();
  if (lane_index() == 0)
    cuda::ptx::mbarrier_arrive(barrier, uint32_t(lanes_copy ? 1 : kLoaderArrivals));
}

__device__ __forceinline__ uint4 widen_codes(uint32_t low, uint32_t high) {
  const uint2 first = widen_word(low);
  const uint2 second = widen_word(high);
  return {first.x, first.y, second.x, second.y};
}

/// What the tensor cores multiply. With an FP8 cache, BF16 queries are scaled to FP16's range.
template <class T, bool kFp8>
using MlaValue = std::conditional_t<kFp8, __half, T>;

}  // namespace quantern
