// Turns a warp's 16 rows of an item into rows of the output, 128 columns at a time, through staging
// memory of its own. That many are also a group, so the gated kernel can quantize them.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "device/gated.cuh"
#include "device/gemm/mma.cuh"
#include "device/moe/fp8_source.cuh"
#include "device/quantize.cuh"
#include "moe/plan.h"

namespace quantern {

inline constexpr PrefillTile kExpertTile = kPrefillTiles[kExpertPrefillVariant];
inline constexpr PrefillLayout kExpertLayout{kExpertTile};
static_assert(kExpertTile.channels == 2 * kBlock && kExpertTile.store_rounds == 2);

template <class T, bool kGated>
class ExpertPrefillEpilogue {
 public:
  using Totals = Fragment<2 * kBlock>;

  /// Starts loads that the mainloop then hides.
  __device__ ExpertPrefillEpilogue(const ExpertGemm& gemm, const ItemSchedule& schedule,
                                   const Item& item, int warp)
      : gemm_(gemm),
        schedule_(schedule),
        item_(item),
        staging_(shared_address(constant<kExpertLayout.staging> +
                                warp * constant<kExpertLayout.warp_staging_bytes>)) {
    const int row = warp * kWarpRows + lane_index() % kWarpRows;
    pair_ = row < item.tile.count ? gemm.table.order[item.tile.first + row] : -1;
    if (gemm.weights.per_channel()) stage_channel_scales();
  }

  __device__ void run(Totals& totals) const {
    if (gemm_.weights.per_channel()) scale(totals);
    if (__all_sync(~0U, pair_ < 0)) return;
    // The four registers of a vector are what one stmatrix takes.
    const auto vector_of = [&](int which_half, int step) {
      return make_vector<T>(
          [&](int i) { return totals.values[(which_half * kSteps + step) * kVector + i]; });
    };
#pragma unroll
    for (int which_half = 0; which_half < (kGated ? 1 : 2); ++which_half) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const Vector<T> values =
            kGated ? swiglu(vector_of(0, step), vector_of(1, step)) : vector_of(which_half, step);
        cute::SM90_U32x4_STSM_N::copy(
            values.words[0], values.words[1], values.words[2], values.words[3],
            *shared_at<cute::uint128_t>(
                staged(lane_index() % kWarpRows, 2 * step + lane_index() / kWarpRows)));
      }
      __syncwarp();
      if (kGated && gemm_.out_scales.data != nullptr) {
        send<true>(schedule_.channel_of(item_.channel_tile, which_half));
      } else {
        send<false>(schedule_.channel_of(item_.channel_tile, which_half));
      }
      __syncwarp();
    }
  }

 private:
  static constexpr int kSteps = kBlock / 16;
  static constexpr int kLanes = 8;  ///< That share a row, with two vectors each.

  __device__ SharedAddress staged(int row, int vector) const {
    return staging_ + row * 2 * kBlock + (vector ^ row % 8) * 16;
  }

  __device__ void stage_channel_scales() const {
#pragma unroll 1
    for (int row = lane_index(); row < 2 * kBlock; row += kWarpSize) {
      load_scale(
          &ChannelScales(gemm_.weights, schedule_, item_, row / kBlock, row % kBlock).of_total(),
          staging_ + 4 * row);
    }
  }

  __device__ void scale(Totals& totals) const {
    cute::cp_async_fence();
    cute::cp_async_wait<0>();
    __syncwarp();
#pragma unroll
    for (int octet = 0; octet < Totals::kOctets; ++octet) {
      const float2 scales = *shared_at<float2>(staging_ + 4 * fragment_column(octet, 0));
      for (int i = 0; i < 4; ++i)
        totals.at(octet, i / 2, i % 2) *= i % 2 == 0 ? scales.x : scales.y;
    }
    __syncwarp();
  }

  template <bool kQuantizes>
  __device__ void send(int first_column) const {
    using Out = std::conditional_t<kQuantizes, uint8_t, T>;
    const int lane = lane_index() % kLanes;
    const int column = first_column + lane * kVector;
    const int left = gemm_.weights.outputs() - column;
#pragma unroll
    for (int first = 0; first < kWarpRows; first += kWarpSize / kLanes) {
      const int row = first + lane_index() / kLanes;
      const int pair = __shfl_sync(~0U, pair_, row);
      Vector<T> values[2];
      for (int i = 0; i < 2; ++i)
        values[i] = reinterpret_bits<Vector<T>>(*shared_at<uint4>(staged(row, lane + i * kLanes)));
      const RowAccess<Out, RowLayout::kAligned> out(
          reinterpret_cast<BitsOf<Out>*>(gemm_.out.data + pair * gemm_.out.row_stride), 1, column);
      const auto store = [&](int i, const Vector<Out>& vector) {
        out.store(i * kLanes * kVector, pair < 0 ? 0 : left - i * kLanes * kVector, vector);
      };
      if constexpr (kQuantizes) {
        const Coding coding = coding_of({max_over_lanes(peak_of<2>(values), kLanes)},
                                        CodeFormat::kFp8, gemm_.power_of_two);
        for (int i = 0; i < 2; ++i) store(i, encode<CodeFormat::kFp8>(values[i], coding, false));
        if (pair >= 0 && lane == 0)
          gemm_.out_scales(pair, item_.channel_tile) = coding.by_scale.divisor();
      } else {
        for (int i = 0; i < 2; ++i) store(i, values[i]);
      }
    }
  }

  const ExpertGemm& gemm_;
  const ItemSchedule& schedule_;
  const Item& item_;
  SharedAddress staging_;
  int pair_;  ///< Of the row that has the lane's number, or -1.
};

}  // namespace quantern
