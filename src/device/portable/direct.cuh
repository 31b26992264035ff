// A strip of weights that are multiplied as they are stored.
#pragma once

#include "device/portable/strip.cuh"
#include "device/vector.cuh"

namespace quantern {

template <class Code, bool kScalesBlocks>
class DirectStrip {
 public:
  struct Source {};
  using Sum = SumOf<Code>;
  static constexpr bool kBlockScales = kScalesBlocks;

  __device__ DirectStrip(const PortableParams<Source>& params, StripPlace place)
      : weights_(params.gemm.weights),
        step_(params.tiling.k_groups * kBlock),
        column_(place.first_block * kBlock + lane_index() % kRowLanes * kChunk -
                weights_.k_offset) {
    const int row = place.channel - weights_.n_offset + lane_index() / kRowLanes;
    next_ = weights_.codes + weights_.start(place.expert, place.part) + row * weights_.row_stride +
            column_;
    for (int i = 0; i < kLoads; ++i)
      rows_ |= (unsigned(row + i * kRowsAtOnce) < unsigned(weights_.channels)) << i;
    rows_ = pinned(rows_);
  }

  __device__ void load(SharedAddress record) {
    const int rows = unsigned(column_) < unsigned(weights_.width) ? rows_ : 0;
    const uint8_t* source = next_;
#pragma unroll
    for (int i = 0; i < kLoads; ++i, source += kRowsAtOnce * weights_.row_stride) {
      copy_bytes(record + swizzled((i * kWarpSize + lane_index()) * kChunk, kBlock), source,
                 (rows >> i & 1) * kChunk);
    }
    column_ += step_;
    next_ += step_;
  }

  template <int kColumns>
  __device__ void multiply(Fragment<kColumns, Sum>& totals, const StripStage& stage) const {
    const int own = swizzled(
        lane_index() % kStripChannels * kBlock + lane_index() / kStripChannels * kChunk, kBlock);
    uint32_t rows[2][2][4];
#pragma unroll
    for (int step = 0; step < 4; ++step)
      load_matrices(rows[step / 2][step % 2], stage.record + (own ^ 32 * step));
    const float scale = kFp8SumGrowth * (kBlockScales ? load_float(stage.weight_scale) : 1);
#pragma unroll
    for (int octet = 0; octet < totals.kOctets; ++octet) {
      // FP8 tensor cores may keep fewer bits than FP32, so each of their blocks starts from zero.
      Fragment<8, Sum> block{};
      Sum* const sums = kIsFp8 ? block.values : &totals.at(octet, 0, 0);
      for (int index = 0; index < 2; ++index)
        multiply_steps<Code>(sums, rows[index], stage, octet, index);
      if constexpr (kIsFp8) {
        promote(totals, 8 * octet, block, {scale, scale}, [&](int /*octet*/, int odd) {
          return kBlockScales ? load_float(stage.token_scales + 4 * fragment_column(octet, odd))
                              : 1;
        });
      }
    }
  }

  template <class Totals>
  __device__ void finish(Totals& /*totals*/) const {}

 private:
  static constexpr bool kIsFp8 = std::is_same_v<Code, __nv_fp8_e4m3>;
  static constexpr int kRowLanes = kBlock / kChunk;
  static constexpr int kRowsAtOnce = kWarpSize / kRowLanes;
  static constexpr int kLoads = kStripChannels / kRowsAtOnce;

  __device__ static float load_float(SharedAddress address) { return *shared_at<float>(address); }

  const ExpertWeights& weights_;
  int step_;
  int column_;
  const uint8_t* next_;
  int rows_ = 0;  ///< A bit for each of the lane's that exists.
};

}  // namespace quantern
