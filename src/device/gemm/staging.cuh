// Outputs leave a prefill kernel through shared memory, so that they drain behind the next tile's
// math. Each warp works alone, on staging memory of its own.
#pragma once

#include <cuda/ptx>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "device/thread.cuh"
#include "gemm/problem.h"
#include "gemm/schedule.h"
#include "runtime/tensor_map.h"

namespace quantern {

/// kBoxes boxes side by side, each of kRows tokens and kBoxColumns channels.
template <int kRows, int kBoxColumns, int kBoxes>
class OutputStaging {
 public:
  __device__ OutputStaging(const GemmOutput& out, const OutputMap& map, int offset, int warp)
      : out_(out), map_(map), start_(shared_address(offset + warp * kBoxes * kBoxBytes)) {
    if (threadIdx.x == 0 && map.usable) cute::prefetch_tma_descriptor(&map.map);
  }

  /// Waits until what was sent before has been read.
  __device__ void reclaim() const {
    cute::tma_store_wait<0>();
    __syncwarp();
  }

  __device__ SharedAddress at(int row, int box, int column) const {
    return start_ + box * kBoxBytes + swizzled((row * kBoxColumns + column) * 2, 2 * kBoxColumns);
  }

  __device__ void send(TileOrigin origin) const {
    cute::tma_store_fence();
    __syncwarp();
    if (map_.usable) {
      if (!cute::elect_one_sync()) return;
      if (map_.folded) {
        cute::SM90_TMA_STORE_3D::copy(&map_.map, shared_at(start_), 0, origin.token,
                                      unsigned(origin.channel) / kBoxColumns);
      } else {
#pragma unroll 1
        for (int box = 0; box < kBoxes; ++box) {
          cute::SM90_TMA_STORE_3D::copy(&map_.map, shared_at(start_ + box * kBoxBytes),
                                        origin.channel + box * kBoxColumns, origin.token, 0);
        }
      }
      return cute::tma_store_arrive();
    }
    const int rows = min(out_.tokens - origin.token, kRows);
#pragma unroll 1
    for (unsigned column = lane_index(); column < kBoxes * kBoxColumns; column += kWarpSize) {
      if (origin.channel + column >= out_.channels) continue;  // Negative ones wrap around.
      uint16_t* target = &out_.values(origin.token, origin.channel + column);
#pragma unroll 4
      for (int row = 0; row < rows; ++row, target += out_.values.row_stride) {
        *target = *shared_at<uint16_t>(at(row, column / kBoxColumns, column % kBoxColumns));
      }
    }
  }

 private:
  static constexpr int kBoxBytes = kRows * kBoxColumns * 2;

  const GemmOutput& out_;
  const OutputMap& map_;
  SharedAddress start_;
};

/// The stores must be complete, not just read, when the kernel ends.
__device__ __forceinline__ void drain_outputs() {
  cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
}

}  // namespace quantern
