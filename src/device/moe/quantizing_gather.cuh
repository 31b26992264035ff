// Gathers a tile's 16-bit tokens and quantizes them into the ring.
#pragma once

#include "device/gemm/ring.cuh"
#include "device/quantize.cuh"
#include "moe/problem.h"

namespace quantern {

/// One of four warps, which take stages in turn so that their trips to L2 overlap. A warp holds
/// four rows at a time, and has the next four in flight: tokens of one stage or, if there are only
/// one or two, those of its next stages too.
template <class T, int kColumns>
class QuantizingGather {
 public:
  __device__ QuantizingGather(const ExpertGemm& gemm, const int* order, Ring ring, int peaks,
                              int warp)
      : gemm_(gemm),
        order_(order),
        ring_(ring),
        peaks_(shared_address(peaks)),
        warp_(warp),
        block_(warp) {
    for (int stage = 0; stage < warp; ++stage) ring_.advance();
  }

  __device__ void load(ExpertTile tile) {
    const bool whole_rows = gemm_.weights.per_channel();
    const int blocks = gemm_.weights.blocks();
    if (whole_rows) survey(tile);
    const int shift = tile.count > 2 ? 2 : tile.count / 2;
    const int turns = kRowsAtOnce >> shift;  // The warp's stages that its rows reach into.
    const int own_turn = lane_index() / kLanes >> shift;
    const int first_token = lane_index() / kLanes - (own_turn << shift);
    Chunk<T> next = fetch(tile, first_token, block_ + own_turn * kWarps);
#pragma unroll 1
    for (int token = first_token; block_ < blocks;) {
      const Chunk<T> chunk = next;
      const bool ends_stage = token - first_token + kRowsAtOnce >= tile.count;
      const int next_token = ends_stage ? first_token : token + kRowsAtOnce;
      next = fetch(tile, next_token, block_ + (own_turn + (ends_stage ? turns : 0)) * kWarps);
      const auto [codes, scale] = encode_chunk(
          chunk, whole_rows ? row_peak(token) : max_over_lanes(peak_of<2>(chunk.vectors), kLanes),
          gemm_.power_of_two);
#pragma unroll 1
      for (int turn = 0; turn < turns && block_ < blocks; ++turn) {
        ring_.wait_empty();
        if (turn == own_turn) store(codes, scale, token);
        if (ends_stage) finish_stage();
      }
      token = next_token;
    }
    block_ -= blocks;
  }

 private:
  static constexpr int kWarps = 4;
  static constexpr int kLanes = kChunksPerBlock;  ///< That share a token.
  static constexpr int kRowsAtOnce = kWarpSize / kLanes;

  /// Zeros outside the tile or the row.
  __device__ Chunk<T> fetch(ExpertTile tile, int token, int block) const {
    const int column = block * kBlock + lane_index() % kLanes * kChunk;
    if (token >= tile.count || column >= gemm_.tokens.width) return {};
    const int row = gemm_.by_pairs_per_row.divide(order_[tile.first + token]);
    const RowAccess<T, RowLayout::kAligned> reader(&gemm_.tokens.matrix<uint16_t>()(row, 0), 1,
                                                   column);
    return {{reader.load(0, kVector), reader.load(kVector, kVector)}};
  }

  __device__ void store(const Chunk<uint8_t>& codes, float scale, int token) const {
    const int lane = lane_index() % kLanes;
    *shared_at<uint4>(ring_.codes() + swizzled(token * kBlock + lane * kChunk, kBlock)) =
        reinterpret_bits<uint4>(codes);
    if (lane == 0) shared_at<float>(ring_.scales())[token] = scale;
  }

  __device__ void finish_stage() {
    cutlass::arch::fence_view_async_shared();
    Barrier::arrive(ring_.full_barrier());
    for (int stage = 0; stage < kWarps; ++stage) ring_.advance();
    block_ += kWarps;
  }

  /// Each warp finds the peaks of a quarter of the blocks. Items alternate between two records of
  /// them, since a warp may be one barrier ahead of another.
  __device__ void survey(ExpertTile tile) {
    constexpr int kAtOnce = 4;
    record_ ^= kColumns;
#pragma unroll 1
    for (int first = 0; first < tile.count; first += kRowsAtOnce) {
      uint32_t peak = 0;
#pragma unroll 1
      for (int block = warp_; block < gemm_.weights.blocks(); block += kAtOnce * kWarps) {
        Chunk<T> chunks[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          chunks[i] = fetch(tile, first + lane_index() / kLanes, block + i * kWarps);
        for (const Chunk<T>& chunk : chunks) peak = max(peak, peak_of<2>(chunk.vectors));
      }
      peak = max_over_lanes(peak, kLanes);
      if (lane_index() % kLanes == 0)
        shared_at<uint32_t>(peaks_)[(record_ + first + lane_index() / kLanes) * kWarps + warp_] =
            peak;
    }
    cutlass::arch::NamedBarrier::sync(kWarpgroupSize, 1);
  }

  __device__ uint32_t row_peak(int token) const {
    const uint4 parts = shared_at<uint4>(peaks_)[record_ + token];
    return max(max(parts.x, parts.y), max(parts.z, parts.w));
  }

  const ExpertGemm& gemm_;
  const int* order_;
  Ring ring_;  ///< At the warp's next stage.
  SharedAddress peaks_;
  int warp_;
  int block_;  ///< That of the stage, counted from the start of the item at hand.
  int record_ = 0;
};

}  // namespace quantern
