// The tokens of a portable tile: which they are, and their way into a stage.
#pragma once

#include "device/portable/strip.cuh"

namespace quantern {

struct TileToken {
  const uint8_t* bytes;
  const float* block_scales;
  TotalScales::Token scales;  ///< They arrive with the first stage.
  int target;                 ///< Its row of the output.
};
static_assert(sizeof(TileToken) == kTileTokenBytes);

/// All threads use one together.
class TileTokens {
 public:
  /// Ends with a barrier.
  __device__ TileTokens(const PortableGemm& gemm, const PortableTiling& tiling, ExpertTile tile)
      : gemm_(gemm), tiling_(tiling), count_(tile.count) {
    const int element = size_in_bytes(gemm.tokens.dtype);
#pragma unroll 1
    for (int token = threadIdx.x; token < count_; token += blockDim.x) {
      const int target =
          gemm.is_sorted() ? gemm.table.order[tile.first + token] : tile.first + token;
      const int source = gemm.by_pairs_per_row.divide(target);
      TileToken& own = record(token);
      own.bytes =
          static_cast<const uint8_t*>(gemm.tokens.data) + source * gemm.tokens.strides[0] * element;
      own.target = target;
      if (gemm.block_scales.present())
        own.block_scales = &gemm.block_scales.at<const float>(source, 0);
      if (const TotalScales& totals = gemm.totals; totals.channels.present()) {
        load_scale(&totals.tokens[source], __cvta_generic_to_shared(&own.scales.scale));
        load_scale(&totals.zero_points[source], __cvta_generic_to_shared(&own.scales.zero_point),
                   totals.zero_points.present());
      }
    }
    const int shift = log2_of(tiling.k_groups * tiling.block_bytes / kChunk);
    first_ = threadIdx.x >> shift;
    step_ = blockDim.x >> shift;
    const int offset = (threadIdx.x - (first_ << shift)) * kChunk;
    column_ = pinned(offset - gemm.first_token_byte());
    target_ = pinned(tiling.tokens_at() + first_ * tiling.token_pitch() + offset);
    row_bytes_ = gemm.tokens.width * element;
    __syncthreads();
    first_row_ = record(min(first_, count_ - 1)).bytes;
  }

  __device__ int count() const { return count_; }
  __device__ static TileToken& record(int token) {
    return reinterpret_cast<TileToken*>(shared_base())[token];
  }

  /// Rows past the count keep stale bytes, which reach only columns that are dropped.
  __device__ void load(SharedAddress stage, int first_block) const {
    if (first_ >= count_) return;
    const int column = first_block * tiling_.block_bytes + column_;
    const int bytes = column < 0 ? 0 : min(max(row_bytes_ - column, 0), kChunk);
    SharedAddress target = stage + target_;
    copy_bytes(target, first_row_ + column, bytes);
#pragma unroll 1
    for (int token = first_ + step_; token < count_; token += step_)
      copy_bytes(target += step_ * tiling_.token_pitch(), record(token).bytes + column, bytes);
  }

  __device__ void load_scales(SharedAddress stage, int first_block) const {
    const int group = threadIdx.x & (tiling_.k_groups - 1);
    const int shift = log2_of(tiling_.k_groups);
    const int block = first_block + group;
#pragma unroll 1
    for (int token = threadIdx.x >> shift; token < count_; token += blockDim.x >> shift) {
      load_scale(record(token).block_scales + block * gemm_.block_scales.column_stride,
                 stage + tiling_.scales_at() + 4 * (group * tiling_.columns + token),
                 block < gemm_.weights.blocks());
    }
  }

 private:
  const PortableGemm& gemm_;
  const PortableTiling& tiling_;
  int count_;
  // The thread copies the same 16 bytes of some tokens.
  int first_;
  int step_;
  int column_;
  int target_;
  const uint8_t* first_row_;
  int row_bytes_;
};

}  // namespace quantern
