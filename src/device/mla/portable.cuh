// The MLA kernel for cards without TMA: the narrow kernel's math warps, which load for themselves.
// It has room for few stages, so each is refilled as soon as its tile is in registers.
#pragma once

#include "device/mla/narrow_math.cuh"

namespace quantern {

template <class T, bool kFp8>
class PortableMla {
  using Math = NarrowMath<T, kFp8>;
  using CacheOctet = typename Math::Operands::CacheOctet;
  static constexpr int kTokens = kNarrowTile.tokens;
  static constexpr int kStages = kFp8 ? 4 : 2;
  static constexpr int kStageBytes = kNarrowOctets * CacheOctet::kBytes;
  static constexpr int kStagesAt = round_up<int>(sizeof(NarrowExchange), kSwizzleBytes);
  /// Each copies 64 bytes of an octet's rows, in every part.
  static constexpr int kLoaders = kNarrowOctets * (kFp8 ? 1 : 2);

 public:
  static constexpr int kSharedBytes = kStagesAt + kStages * kStageBytes;
  static_assert(kSharedBytes <= kLeastSharedBytes);

  __device__ PortableMla(const DecodeParams& params, const Pieces<kNarrowTile>& pieces)
      : params_(params), pieces_(pieces), loaded_(pieces.first_token()), next_(own_octet()) {}

  __device__ void run() {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) load(stage);
    NarrowExchange& exchange = *reinterpret_cast<NarrowExchange*>(shared_base());
    Math math(params_, pieces_, warp_);
    int stage = 0;
#pragma unroll 1
    for (int token = pieces_.first_token(); token < pieces_.end_token(); token += kTokens) {
      cute::cp_async_wait<kStages - 1>();
      __syncthreads();
      math.share_scores(exchange, codes(stage));
      const auto latents = math.load_latents(codes(stage));
      __syncthreads();
      load(stage);
      stage = (stage + 1) % kStages;
      math.weigh(exchange, math.gather_scores(exchange), token,
                 token + kTokens == pieces_.end_token());
      __syncthreads();
      math.add_tile(exchange, latents);
    }
    math.write(exchange);
  }

 private:
  __device__ static SharedAddress codes(int stage) {
    return shared_address(kStagesAt + stage * kStageBytes);
  }

  __device__ CacheOctet own_octet() const {
    return {params_, pieces_.piece(), loaded_ + warp_ % kNarrowOctets * kOctet};
  }

  __device__ void load(int stage) {
    if (warp_ < kLoaders && loaded_ < pieces_.end_token()) {
      const int first = warp_ / kNarrowOctets * kRowLanes;
      next_.copy(pieces_.piece(), first,
                 codes(stage) + warp_ % kNarrowOctets * CacheOctet::kBytes +
                     CacheOctet::place(first + lane_index() % kRowLanes));
      loaded_ += kTokens;
      next_ = own_octet();
    }
    cute::cp_async_fence();
  }

  const DecodeParams& params_;
  const Pieces<kNarrowTile>& pieces_;
  int warp_ = warp_index();
  int loaded_;
  CacheOctet next_;
};

template <class T, bool kFp8>
__global__ void __launch_bounds__(kNarrowMathWarps* kWarpSize)
    mla_portable(const __grid_constant__ DecodeParams params) {
  await_inputs();
  release_successor(params.overlap);
#pragma unroll 1
  for (Pieces<kNarrowTile> pieces(params); pieces.next();)
    PortableMla<T, kFp8>(params, pieces).run();
}

}  // namespace quantern
