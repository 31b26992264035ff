// Widens an FP8 cache on its way into the stages of the wide MLA kernel.
//
// A thread converts only what it has copied itself, so the codes' own ring needs no barriers.
#pragma once

#include "device/mla/wide/loader.cuh"

namespace quantern {

template <class T>
class Fp8Loader : public WideLoader<2, 3> {
  using CodeOctet = Octet<kPartWidth>;
  static constexpr int kTilesAhead = 2;

  static constexpr int kCodes = round_up(Stages::kEnd, kBlock);
  static constexpr int kCodeTileBytes = kWideOctets * CodeOctet::kBytes;

 public:
  using Value = MlaValue<T, true>;
  static constexpr int kSharedBytes = kCodes + kTilesAhead * kCodeTileBytes;

  using WideLoader::WideLoader;

  __device__ void load(const WidePieces& pieces) {
    const Piece& piece = pieces.piece();
    begin_piece(pieces);
// Each turn converts one tile, and has the one kTilesAhead further on copied in its place.
#pragma unroll 1
    for (int tile = piece.first_tile - kTilesAhead; tile < piece.end_tile; ++tile) {
      const int ahead = (tile + kTilesAhead) * kTokens + first_octet_ * kOctet;
      const CodeOctet octets[] = {{params_, piece, ahead}, {params_, piece, ahead + kOctet}};
      if (tile >= piece.first_tile) widen_tile(pieces, tile);
      if (tile + kTilesAhead < piece.end_tile) {
        await_tokens(params_.problem, piece, (tile + kTilesAhead + 1) * kTokens);
#pragma unroll
        for (int i = 0; i < kOwnOctets; ++i)
          octets[i].copy(piece, 0, codes_of(tile + kTilesAhead, i));
      }
      cute::cp_async_fence();
    }
  }

 private:
  __device__ SharedAddress codes_of(unsigned tile, int own_octet) const {
    return shared_address(kCodes) + tile % kTilesAhead * kCodeTileBytes +
           (first_octet_ + own_octet) * CodeOctet::kBytes + lane_index() * kChunk;
  }

  __device__ void widen_tile(const WidePieces& pieces, int tile) {
    cute::cp_async_wait<kTilesAhead - 1>();
    begin_stage(pieces, tile * kTokens);
#pragma unroll 1
    for (int octet = 0; octet < kOwnOctets; ++octet) {
      const SharedAddress source = codes_of(tile, octet);
      const SharedAddress target =
          ring_.part(first_octet_ + octet, 0) + WideOctet::place(lane_index() % kRowLanes * 2);
      uint4 codes[kEntryParts];
#pragma unroll
      for (int part = 0; part < kEntryParts; ++part)
        codes[part] = *shared_at<uint4>(source + part * CodeOctet::kPartBytes);
#pragma unroll
      for (int part = 0; part < kEntryParts; ++part) {
        const int offset = part * WideOctet::kPartBytes;
        *shared_at<uint4>(target + offset) = widen_codes(codes[part].x, codes[part].y);
        *shared_at<uint4>((target ^ kChunk) + offset) = widen_codes(codes[part].z, codes[part].w);
      }
    }
    cutlass::arch::fence_view_async_shared();
    end_stage();
  }
};

}  // namespace quantern
