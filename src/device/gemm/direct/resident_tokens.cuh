// Tokens that the decode kernel's math threads quantize into shared memory before its mainloop.
#pragma once

#include "device/gemm/decode_params.cuh"
#include "device/quantize.cuh"

namespace quantern {

/// One thread's share: a chunk of one token in every few blocks. Codes are ordered by block, then
/// token, and a row is one block of one token.
class ResidentTokens {
 public:
  __device__ ResidentTokens(const DecodeParams& params, const DecodeWork& work, const Rows& x,
                            int k_offset)
      : params_(params),
        x_(x),
        reader_(x, work.origin.token + token(), 0),
        width_(pinned(work.origin.token + token() < x.count ? x.width : 0)),
        rows_per_pass_(unsigned(params.math_threads) / kChunksPerBlock) {
    const int shift = log2_of(params.tiling.tokens);
    column_ = (work.first_block + (row() >> shift)) * kBlock + plane() * kChunk - k_offset;
    columns_per_pass_ = (rows_per_pass_ >> shift) * kBlock;
    rows_left_ = (work.blocks << shift) - row();
    if (unsigned(column_) < width_) reader_.prefetch(column_);
  }

  __device__ static int row() { return threadIdx.x / kChunksPerBlock; }  ///< The thread's first.
  __device__ static int plane() { return threadIdx.x % kChunksPerBlock; }
  __device__ int token() const { return row() & (params_.tiling.tokens - 1); }  ///< In the tile.

  __device__ void start() { next_ = load(column_, rows_left_ > 0); }

  /// Has the threads of a token call `visit(chunk)` for all of it, beyond the CTA's part of K too.
  template <class Visit>
  __device__ void survey(Visit visit) const {
    constexpr int kAtOnce = 2;
    const int first = (row() >> log2_of(params_.tiling.tokens)) * kBlock + plane() * kChunk;
#pragma unroll 1
    for (int column = first; column < width_; column += kAtOnce * columns_per_pass_) {
      const Chunk<uint16_t> chunks[kAtOnce] = {load(column, true),
                                               load(column + columns_per_pass_, true)};
#pragma unroll
      for (const auto& chunk : chunks) with_type(chunk, x_.dtype, visit);
    }
  }

  /// Stores the codes that `encode(chunk, row, inside)` gives. Whole warps call that, with a
  /// negative row where there is none. A chunk that is not inside K is zeros.
  template <class Encode>
  __device__ void finish(Encode encode) {
    const DecodeLayout& layout = params_.layout;
    const SharedAddress codes = shared_address(layout.tokens.codes + plane() * layout.plane_bytes);
#pragma unroll 1
    for (int at = row(); __any_sync(~0U, rows_left_ > 0);
         rows_left_ -= rows_per_pass_, at += rows_per_pass_) {
      const Chunk<uint16_t> chunk = next_;
      const bool inside = unsigned(column_) < width_;
      column_ += columns_per_pass_;
      next_ = load(column_, rows_left_ > rows_per_pass_);
      const Chunk<uint8_t> result = with_type(chunk, x_.dtype, [&](const auto& values) {
        return encode(values, rows_left_ > 0 ? at : -1, inside);
      });
      if (rows_left_ > 0) *shared_at<uint4>(codes + at * kChunk) = reinterpret_bits<uint4>(result);
    }
    cutlass::arch::fence_view_async_shared();
  }

 private:
  /// K is a multiple of kChunk, so a chunk lies inside the row or outside it.
  __device__ Chunk<uint16_t> load(int column, bool wanted) const {
    if (!wanted || unsigned(column) >= width_) return {};
    return {{reader_.load(column, kVector), reader_.load(column + kVector, kVector)}};
  }

  const DecodeParams& params_;
  const Rows& x_;
  RowAccess<uint16_t, RowLayout::kAny> reader_;
  unsigned width_;
  int rows_per_pass_;
  int column_;
  int columns_per_pass_;
  int rows_left_;
  Chunk<uint16_t> next_;
};

}  // namespace quantern
