// What the decode kernel's math threads put into shared memory before its mainloop: all of the
// CTA's scales and, when the kernel quantizes, its token codes. Each array is ordered by block,
// then row.
#pragma once

#include "device/gemm/direct/decode.cuh"
#include "device/gemm/direct/resident_tokens.cuh"

namespace quantern {

using BlockFp8DecodeParams = DirectDecodeParams<BlockFp8Scales>;

/// One thread's share of copying `rows` (a power of two) scales for each of the CTA's blocks.
class ScaleCopy {
 public:
  __device__ ScaleCopy(const BlockFp8DecodeParams& params, const DecodeWork& work,
                       const BlockScales& scales, int first_row, int rows, int offset) {
    const int shift = log2_of(rows);
    const int row = min(first_row + (threadIdx.x & (rows - 1)), scales.rows - 1);
    const int block = threadIdx.x >> shift;
    blocks_per_pass_ = params.math_threads >> shift;
    source_ = &scales.values(row, work.first_block + block);
    source_step_ = blocks_per_pass_ * scales.values.column_stride;
    target_ = shared_address(offset) + 4 * threadIdx.x;
    target_step_ = 4 * params.math_threads;
    blocks_left_ = work.blocks - block;
    blocks_past_k_ = work.first_block + work.blocks - scales.blocks;
  }

  __device__ void start() {
#pragma unroll 1
    for (; blocks_left_ > 0; blocks_left_ -= blocks_per_pass_) {
      load_scale(source_, target_, blocks_left_ > blocks_past_k_);
      target_ += target_step_;
      source_ += source_step_;
    }
  }

  __device__ void prefetch() const {
    if (blocks_left_ > max(blocks_past_k_, 0)) prefetch_to_l2(source_);
  }

 private:
  const float* source_;
  int64_t source_step_;
  SharedAddress target_;
  int target_step_;
  int blocks_per_pass_;
  int blocks_left_;
  int blocks_past_k_;  ///< The last step may reach past K.
};

/// One thread's share of the token scales, when the codes come through the ring.
class StreamedTokens {
 public:
  __device__ StreamedTokens(const BlockFp8DecodeParams& params, const DecodeWork& work)
      : scales_(params, work, params.scales.tokens, work.origin.token, params.tiling.tokens,
                params.layout.token_scales) {
    scales_.prefetch();
  }

  __device__ void start() { scales_.start(); }
  __device__ void finish() const {}

 private:
  ScaleCopy scales_;
};

/// One thread's share of quantizing the CTA's tokens, a group at a time.
class QuantizedTokens {
 public:
  __device__ QuantizedTokens(const BlockFp8DecodeParams& params, const DecodeWork& work)
      : params_(params), tokens_(params, work, params.x, params.weight_boxes.k_offset) {}

  __device__ void start() { tokens_.start(); }

  __device__ void finish() {
    tokens_.finish([&](const auto& chunk, int row, bool /*inside*/) {
      const auto [codes, scale] =
          encode_chunk(chunk, max_over_lanes(peak_of<2>(chunk.vectors), kChunksPerBlock),
                       params_.scales.power_of_two);
      if (row >= 0 && tokens_.plane() == 0)
        *shared_at<float>(shared_address(params_.layout.token_scales + 4 * row)) = scale;
      return codes;
    });
  }

 private:
  const BlockFp8DecodeParams& params_;
  ResidentTokens tokens_;
};

}  // namespace quantern
