// Brings a tile's tokens into a stage, as TMA would if it could gather rows.
#pragma once

#include "device/gemm/loader.cuh"
#include "moe/problem.h"

namespace quantern {

/// The copies of kThreads loaders for a tile of up to kTokens. A K block of a token is kParts rows
/// of 128 bytes; with one, it is FP8 and has a scale. Rows past the tile keep stale bytes, which
/// reach only outputs that are dropped.
template <int kTokens, int kParts, int kThreads = kWarpgroupSize>
class TokenGather {
 public:
  __device__ TokenGather(const ExpertGemm& gemm, const int* order, ExpertTile tile) : gemm_(gemm) {
    const auto row_of = [&](int token) {
      return token < tile.count ? gemm.by_pairs_per_row.divide(order[tile.first + token]) : -1;
    };
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      rows_[pass] = row_of(pass * kTokensPerPass + thread() / kLanes);
    if constexpr (kParts == 1) {
      const int row = row_of(thread());
      scales_ = row < 0 ? nullptr : &gemm.token_scales.at<float>(row, 0);
    }
  }

  /// Each thread then arrives, once its copies have landed.
  __device__ void load(SharedAddress codes, SharedAddress scales, int block) const {
    const Rows& tokens = gemm_.tokens;
    const auto stride = int(tokens.strides[0]) * kParts;
    const SharedAddress target = codes + swizzled(thread() * kChunk, kBlock);
    const int column = block * kParts * kBlock + thread() % kLanes * kChunk;
    const uint8_t* const start = pinned(static_cast<const uint8_t*>(tokens.data) + column);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pinned(rows_[pass]);  // Addresses would take twice the registers.
      if (row < 0) continue;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        copy_chunk(target + (part * kTokens + pass * kTokensPerPass) * kBlock,
                   start + int64_t{row} * stride + part * kBlock,
                   column + part * kBlock < tokens.width * kParts);
      }
    }
    if (scales_ != nullptr)
      load_scale(scales_ + block * gemm_.token_scales.column_stride, scales + 4 * thread());
  }

  __device__ static unsigned thread() { return threadIdx.x % kThreads; }

 private:
  static constexpr int kLanes = kBlock / kChunk;  ///< That share a row.
  static constexpr int kTokensPerPass = kThreads / kLanes;
  static constexpr int kPasses = kTokens / kTokensPerPass;

  const ExpertGemm& gemm_;
  int rows_[kPasses];
  const float* scales_ = nullptr;
};

}  // namespace quantern
