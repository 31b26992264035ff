// Up to 16 rows on cards without TMA: the narrow kernel's math warps, which load for themselves.
// Stages are few, so each is refilled as soon as its tile is in registers.
#pragma once

#include "device/mla/narrow_math.cuh"
#include "device/mla/portable/stages.cuh"

namespace quantern {

template <class T, bool kFp8>
struct PortableNarrowMla {
  static constexpr MlaTile kTile = kNarrowTile;
  using Stages = PortableStages<kTile, kFp8, NarrowExchange>;
  static_assert(kNarrowMathWarps == kPortableMlaWarps);

  __device__ static void attend(const DecodeParams& params, const Pieces<kTile>& pieces) {
    const int warp = warp_index();
    Stages stages(params, pieces, warp);
#pragma unroll 1
    for (int stage = 0; stage < Stages::kCount; ++stage) stages.load();
    NarrowExchange& exchange = Stages::head();
    NarrowMath<T, kFp8> math(params, pieces, warp);
#pragma unroll 1
    for (int token = pieces.first_token(); token < pieces.end_token(); token += kTile.tokens) {
      cute::cp_async_wait<Stages::kCount - 1>();
      __syncthreads();
      math.share_scores(exchange, Stages::of(token));
      const auto latents = math.load_latents(Stages::of(token));
      __syncthreads();
      stages.load();
      math.weigh(exchange, math.gather_scores(exchange), token,
                 token + kTile.tokens == pieces.end_token());
      __syncthreads();
      math.add_tile(exchange, latents);
    }
    math.write(exchange);
  }
};

}  // namespace quantern
