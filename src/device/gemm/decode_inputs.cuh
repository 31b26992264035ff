// What the decode kernel's math threads put into shared memory before its mainloop: all of the
// CTA's scales and, when the kernel quantizes, its token codes. Each array is ordered by block,
// then row.
#pragma once

#include "device/gemm/decode_params.cuh"
#include "device/overlap.cuh"
#include "device/quantize.cuh"

namespace quantern {

/// One thread's share of copying `rows` (a power of two) scales for each of the CTA's blocks.
class ScaleCopy {
 public:
  __device__ ScaleCopy(const DecodeParams& params, const DecodeWork& work,
                       const BlockScales& scales, int first_row, int rows, int offset) {
    const int shift = __popc(rows - 1);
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
  __device__ StreamedTokens(const DecodeParams& params, const DecodeWork& work)
      : scales_(params, work, params.token_scales, work.origin.token, params.tiling.tokens,
                params.layout.token_scales) {
    scales_.prefetch();
  }

  __device__ void start() { scales_.start(); }
  __device__ void finish() const {}

 private:
  ScaleCopy scales_;
};

/// One thread's share of quantizing the CTA's tokens: a chunk of one token in every few blocks.
class ResidentTokens {
 public:
  __device__ ResidentTokens(const DecodeParams& params, const DecodeWork& work)
      : params_(params),
        reader_(params.x, work.origin.token + (row() & (params.tiling.tokens - 1))),
        rows_per_pass_(unsigned(params.math_threads) / kLanes) {
    const int shift = __popc(params.tiling.tokens - 1);
    column_ = (work.first_block + (row() >> shift)) * kBlock + plane() * kChunk -
              params.weight_boxes.k_offset;
    columns_per_pass_ = (rows_per_pass_ >> shift) * kBlock;
    rows_left_ = (work.blocks << shift) - row();
    reader_.prefetch(column_);
  }

  __device__ void start() { next_ = reader_.load(column_, rows_left_ > 0); }

  __device__ void finish() {
    const DecodeLayout& layout = params_.layout;
    SharedAddress codes =
        shared_address(layout.tokens.codes + plane() * layout.plane_bytes + row() * kChunk);
    SharedAddress scale = shared_address(layout.token_scales + row() * 4);
    // Whole warps stay in the loop for the shuffles.
#pragma unroll 1
    for (; __any_sync(~0U, rows_left_ > 0); rows_left_ -= rows_per_pass_) {
      const Chunk chunk = next_;
      column_ += columns_per_pass_;
      next_ = reader_.load(column_, rows_left_ > rows_per_pass_);
      const QuantizedChunk result =
          quantize_chunk(chunk, params_.x.dtype, kLanes, params_.power_of_two_scales);
      if (rows_left_ > 0) {
        *shared_at<uint4>(codes) = result.codes;
        if (plane() == 0) *shared_at<float>(scale) = result.scale;
      }
      codes += rows_per_pass_ * kChunk;
      scale += rows_per_pass_ * 4;
    }
    cutlass::arch::fence_view_async_shared();
  }

 private:
  static constexpr int kLanes = kBlock / kChunk;

  __device__ static int row() { return threadIdx.x / kLanes; }
  __device__ static int plane() { return threadIdx.x % kLanes; }

  const DecodeParams& params_;
  RowReader reader_;
  int rows_per_pass_;
  int column_;
  int columns_per_pass_;
  int rows_left_;
  Chunk next_;
};

}  // namespace quantern
