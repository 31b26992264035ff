// The stages of the MLA kernels for cards without TMA, which all warps fill by cp.async.
#pragma once

#include "device/mla/warp_operands.cuh"

namespace quantern {

inline constexpr int kPortableMlaWarps = 8;

/// They follow a `Head` in shared memory. The smallest card has room for two of a 16-bit cache.
template <MlaTile kTile, bool kFp8, class Head>
class PortableStages {
  using CacheOctet = Octet<kPartWidth*(kFp8 ? 1 : 2)>;
  static constexpr int kOctets = kTile.tokens / kOctet;
  static constexpr int kStageBytes = kOctets * CacheOctet::kBytes;
  static constexpr int kStart = round_up<int>(sizeof(Head), kSwizzleBytes);
  /// Each copies 64 bytes of an octet's rows, in every part.
  static constexpr int kLoaders = kOctets * (kFp8 ? 1 : 2);

 public:
  static constexpr int kCount = kFp8 ? 4 : 2;
  static constexpr int kSharedBytes = kStart + kCount * kStageBytes;
  static_assert(kSharedBytes <= kLeastSharedBytes && kLoaders <= kPortableMlaWarps);

  __device__ PortableStages(const DecodeParams& params, const Pieces<kTile>& pieces, int warp)
      : params_(params),
        pieces_(pieces),
        warp_(warp),
        loaded_(pieces.first_token()),
        next_(own_octet()) {}

  __device__ static Head& head() { return *reinterpret_cast<Head*>(shared_base()); }

  /// The stage of the tile that starts at `token`.
  __device__ static SharedAddress of(unsigned token) {
    return shared_address(kStart + token / kTile.tokens % kCount * kStageBytes);
  }

  /// Starts on the next tile, if there is one. Either way that makes a group of copies.
  __device__ void load() {
    if (warp_ < kLoaders && loaded_ < pieces_.end_token()) {
      const int first = warp_ / kOctets * kRowLanes;
      next_.copy(pieces_.piece(), first,
                 of(loaded_) + warp_ % kOctets * CacheOctet::kBytes +
                     CacheOctet::place(first + lane_index() % kRowLanes));
      loaded_ += kTile.tokens;
      next_ = own_octet();
    }
    cute::cp_async_fence();
  }

 private:
  __device__ CacheOctet own_octet() const {
    return {params_, pieces_.piece(), loaded_ + warp_ % kOctets * kOctet};
  }

  const DecodeParams& params_;
  const Pieces<kTile>& pieces_;
  int warp_;
  int loaded_;
  CacheOctet next_;
};

}  // namespace quantern
