// What the decode kernel's math threads put into shared memory before its mainloop: all of the
// CTA's scales and, when the kernel quantizes, its token codes. Each array is ordered by block,
// then row.
#pragma once

#include "device/gemm/block_fp8/decode_params.cuh"
#include "device/overlap.cuh"
#include "device/quantize.cuh"

namespace quantern {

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
class QuantizedTokens {
 public:
  __device__ QuantizedTokens(const BlockFp8DecodeParams& params, const DecodeWork& work)
      : params_(params),
        reader_(params.x, token(params, work), 0),
        width_(pinned(token(params, work) < params.x.count ? params.x.width : 0)),
        rows_per_pass_(unsigned(params.math_threads) / kLanes) {
    const int shift = log2_of(params.tiling.tokens);
    column_ = (work.first_block + (row() >> shift)) * kBlock + plane() * kChunk -
              params.weight_boxes.k_offset;
    columns_per_pass_ = (rows_per_pass_ >> shift) * kBlock;
    rows_left_ = (work.blocks << shift) - row();
    if (unsigned(column_) < width_) reader_.prefetch(column_);
  }

  __device__ void start() { next_ = load(rows_left_ > 0); }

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
      next_ = load(rows_left_ > rows_per_pass_);
      const QuantizedChunk result = params_.x.dtype == DType::kFloat16
                                        ? quantize<__half>(chunk)
                                        : quantize<__nv_bfloat16>(chunk);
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

  /// Of either 16-bit format.
  struct Chunk {
    Vector<uint16_t> vectors[2];
  };

  struct QuantizedChunk {
    uint4 codes;
    float scale;
  };

  __device__ static int row() { return threadIdx.x / kLanes; }
  __device__ static int plane() { return threadIdx.x % kLanes; }
  __device__ static int token(const BlockFp8DecodeParams& params, const DecodeWork& work) {
    return work.origin.token + (row() & (params.tiling.tokens - 1));
  }

  /// K is a multiple of kChunk, so a chunk lies inside the row or outside it.
  __device__ Chunk load(bool wanted) const {
    if (!wanted || unsigned(column_) >= width_) return {};
    return {{reader_.load(column_, kVector), reader_.load(column_ + kVector, kVector)}};
  }

  template <class T>
  __device__ QuantizedChunk quantize(const Chunk& chunk) const {
    constexpr CodeFormat kFormat = CodeFormat::kFp8;
    const Vector<T> vectors[] = {reinterpret_bits<Vector<T>>(chunk.vectors[0]),
                                 reinterpret_bits<Vector<T>>(chunk.vectors[1])};
    const uint32_t peak = max_over_lanes(peak_of<2>(vectors), kLanes);
    const Coding coding = coding_of({peak}, kFormat, params_.power_of_two_scales);
    const Codes low = encode<kFormat>(vectors[0], coding, false);
    const Codes high = encode<kFormat>(vectors[1], coding, false);
    return {{low.words[0], low.words[1], high.words[0], high.words[1]}, coding.by_scale.divisor()};
  }

  const BlockFp8DecodeParams& params_;
  RowAccess<uint16_t, RowLayout::kAny> reader_;
  unsigned width_;
  int rows_per_pass_;
  int column_;
  int columns_per_pass_;
  int rows_left_;
  Chunk next_;
};

}  // namespace quantern
