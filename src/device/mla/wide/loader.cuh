// The loaders of the wide MLA kernel.
#pragma once

#include "device/mla/wide/stage.cuh"

namespace quantern {

using WidePieces = Pieces<kWideTile>;

/// What the loaders of both kinds of cache share.
template <int kStages, int kRegisterParts>
class WideLoader {
 public:
  using Stages = StageRing<kStages, kRegisterParts>;

  __device__ WideLoader(const DecodeParams& params, int warp)
      : params_(params), first_octet_(kOwnOctets * warp) {}

  /// Tells the other warps that no piece follows, and stays for the partner's last releases.
  __device__ void finish() {
    ring_.wait_empty();
    if (leads()) ring_.control().rows.count = 0;
    end_stage();
#pragma unroll 1
    for (int stage = 1; stage < kStages; ++stage, ring_.advance()) ring_.wait_empty();
    cute::cp_async_wait<0>();
  }

 protected:
  static constexpr int kTokens = kWideTile.tokens;

  __device__ bool leads() const { return first_octet_ == 0 && lane_index() == 0; }

  __device__ void begin_piece(const WidePieces& pieces) {
    ring_.wait_empty();
    if (leads()) {
      ring_.control().sequence = pieces.piece().sequence;
      ring_.control().rows = pieces.rows();
    }
    end_stage();
  }

  __device__ void begin_stage(const WidePieces& pieces, int token) const {
    ring_.wait_empty();
    if (!leads()) return;
    StageControl& control = ring_.control();
    control.tokens_left = pieces.piece().length.tokens - token;
    control.is_last = token + kTokens == pieces.end_token();
    control.rows = pieces.rows();
  }

  __device__ void end_stage(bool lanes_copy = false) {
    arrive_as_loader(ring_.full_barrier(), lanes_copy);
    ring_.advance();
  }

  const DecodeParams& params_;
  Stages ring_;
  int first_octet_;
};

/// For a 16-bit cache.
template <class T>
class DirectLoader : public WideLoader<3, 5> {
 public:
  using Value = T;
  static constexpr int kSharedBytes = Stages::kEnd;

  using WideLoader::WideLoader;

  __device__ void load(const WidePieces& pieces) {
    const Piece& piece = pieces.piece();
    begin_piece(pieces);
#pragma unroll 1
    for (int token = pieces.first_token(); token < pieces.end_token(); token += kTokens) {
      const int first = token + first_octet_ * kOctet;
      const WideOctet octets[] = {{params_, piece, first}, {params_, piece, first + kOctet}};
      await_tokens(params_.problem, piece, token + kTokens);
      begin_stage(pieces, token);
      bool lanes_copy = false;
#pragma unroll
      for (int i = 0; i < kOwnOctets; ++i) {
        const Mover mover = !params_.paired   ? Mover::kAlone
                            : blockIdx.x == i ? Mover::kForBoth
                                              : Mover::kPartner;
        lanes_copy |=
            octets[i].load(piece, ring_.part(first_octet_ + i, 0), ring_.full_barrier(), mover);
      }
      end_stage(lanes_copy);
    }
  }
};

}  // namespace quantern
