// The MLA kernel for up to 16 rows, which are exactly those of mma.sync.
//
// Warps, in order:
//   eight math warps  each takes 64 latent columns, as keys and as values, and 8 rotated ones
//   four loaders      each fills one octet of every stage; ring.cuh gives the barrier protocol
// The math warps wait for the previous kernel before they load their queries.
#pragma once

#include "device/gemm/window.cuh"
#include "device/mla/narrow_math.cuh"

namespace quantern {

inline constexpr int kNarrowThreads = (kNarrowMathWarps + kNarrowOctets) * kWarpSize;

/// What precedes the stages in shared memory.
struct alignas(kSwizzleBytes) NarrowHead {
  NarrowExchange exchanges[2];  ///< Tiles alternate.
  uint64_t barriers[32];
};

template <class T, bool kFp8>
class NarrowKernel {
 public:
  using Operands = WarpOperands<T, kFp8>;
  using CacheOctet = typename Operands::CacheOctet;
  static constexpr int kStageBytes = kNarrowOctets * CacheOctet::kBytes;

  /// A chained call fills them all while its predecessor merges.
  static constexpr int kStages = kFp8 ? 10 : 5;
  static constexpr int kWindow = kFp8 ? 3 : 2;
  static constexpr int kSharedBytes = sizeof(NarrowHead) + kStages * kStageBytes;

  __device__ explicit NarrowKernel(const DecodeParams& params)
      : params_(params),
        ring_({kStages, sizeof(NarrowHead), kStageBytes, offsetof(NarrowHead, barriers)}) {}

  __device__ void run() {
    const bool loads = warp_ >= kNarrowMathWarps;
    // The loaders join the barrier that publishes the ring's only once they have work for it.
    if (!loads) {
      if (params_.has_map && threadIdx.x == 0) cute::prefetch_tma_descriptor(&params_.map);
      ring_.initialize(kNarrowOctets * kLoaderArrivals, kNarrowMathWarps, warp_, kNarrowMathWarps);
      NamedBarrier::arrive(kNarrowThreads, 1);
      sync();
    }
    await_weights(params_.overlap);
    release_successor(params_.overlap);
    Pieces<kNarrowTile> pieces(params_);
    if (loads) {
      NamedBarrier::sync(kNarrowThreads, 1);
      load(pieces);
    } else {
#pragma unroll 1
      while (pieces.next()) attend(pieces);
    }
    await_inputs();
  }

 private:
  using NamedBarrier = cutlass::arch::NamedBarrier;
  static constexpr int kTokens = kNarrowTile.tokens;

  __device__ NarrowExchange& exchange(int later = 0) const {
    return shared_at<NarrowHead>(shared_address(0))->exchanges[turn_ ^ later];
  }
  __device__ static void sync() { NamedBarrier::sync(kNarrowMathWarps * kWarpSize, 0); }

  __device__ void load(Pieces<kNarrowTile>& pieces) {
    const int octet = warp_ - kNarrowMathWarps;
    LoadWindow window(ring_, kWindow);
#pragma unroll 1
    while (pieces.next()) {
      const Piece& piece = pieces.piece();
      CacheOctet next(params_, piece, pieces.first_token() + octet * kOctet);
#pragma unroll 1
      for (int token = pieces.first_token(); token < pieces.end_token();
           token += kTokens, ring_.advance()) {
        await_tokens(params_.problem, piece, token + kTokens);
        window.wait_for_room();
        ring_.wait_empty();
        const bool lanes_copy =
            next.load(piece, ring_.codes() + octet * CacheOctet::kBytes, ring_.full_barrier());
        arrive_as_loader(ring_.full_barrier(), lanes_copy);
        next = CacheOctet(params_, piece, token + kTokens + octet * kOctet);
      }
    }
    cute::cp_async_wait<0>();
  }

  __device__ void attend(const Pieces<kNarrowTile>& pieces) {
    NarrowMath<T, kFp8> math(params_, pieces, warp_);
    ring_.wait_full();
    math.share_scores(exchange(1), ring_.codes());
    sync();
    // Each turn scores the next tile and weighs this one, with one barrier for both.
#pragma unroll 1
    for (int token = pieces.first_token(); token < pieces.end_token(); token += kTokens) {
      turn_ ^= 1;
      const Ring stage = ring_;
      ring_.advance();
      const float2 scores = math.gather_scores(exchange());
      const bool is_last = token + kTokens == pieces.end_token();
      if (!is_last) {
        ring_.wait_full();
        math.share_scores(exchange(1), ring_.codes());
      }
      const typename Operands::Latents latents = math.load_latents(stage.codes());
      math.weigh(exchange(), scores, token, is_last);
      arrive_as_warp(stage.empty_barrier());
      sync();
      math.add_tile(exchange(), latents);
    }
    math.write(exchange());
  }

  const DecodeParams& params_;
  Ring ring_;
  int warp_ = warp_index();
  int turn_ = 0;
};

/// The registers leave room for the merging kernel.
template <class T, bool kFp8>
__global__ void __maxnreg__(128) mla_narrow(const __grid_constant__ DecodeParams params) {
  NarrowKernel<T, kFp8>(params).run();
}

}  // namespace quantern
