// Copies tokens element by element: those that TMA cannot read, and those of an act-order weight.
#include "device/overlap.cuh"
#include "gemm/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

constexpr int kThreads = 128;
constexpr int kCtasPerSm = 8;

/// The columns of a row that fill 16 bytes from `first` on. Those past its end read as zero.
template <class Bits>
class GatheredChunk {
 public:
  static constexpr int kElements = 16 / sizeof(Bits);

  /// Reads `order`, which may be null.
  __device__ GatheredChunk(int first, int width, const int32_t* order) {
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      columns_[i] = first + i < width ? first + i : -1;
      if (order != nullptr && columns_[i] >= 0) {
        columns_[i] = min(max(__ldca(order + first + i), 0), width - 1);
      }
    }
  }

  __device__ uint4 load(const Rows& rows, int row) const {
    const Bits* start = &rows.at<Bits>(row, 0);
    constexpr int kPerWord = kElements / 4;
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      const uint32_t bits = columns_[i] < 0 ? 0 : __ldca(start + columns_[i] * rows.column_stride);
      words[i / kPerWord] |= bits << i % kPerWord * 8 * sizeof(Bits);
    }
    return {words[0], words[1], words[2], words[3]};
  }

 private:
  int columns_[kElements];
};

struct GatherParams {
  Overlap overlap;
  const int32_t* order;
  uint4* dense;
  int chunks;  ///< In a row.
  Rows rows;
};

/// A thread takes the same 16 bytes of every few rows.
template <class Bits>
__global__ void __launch_bounds__(kThreads)
    gather_rows(const __grid_constant__ GatherParams params) {
  const int chunk = blockIdx.x * kThreads + threadIdx.x;
  await_weights(params.overlap);
  release_successor(params.overlap);
  const GatheredChunk<Bits> source(chunk * GatheredChunk<Bits>::kElements, params.rows.width,
                                   params.order);
  await_inputs();
  if (chunk >= params.chunks) return;
#pragma unroll 1
  for (int row = blockIdx.y; row < params.rows.count; row += gridDim.y) {
    params.dense[int64_t{row} * params.chunks + chunk] = source.load(params.rows, row);
  }
}

}  // namespace

Status launch_gather_rows(const Rows& rows, const int32_t* order, void* dense, Device device,
                          const Launch& launch) {
  const int element_bytes = size_in_bytes(rows.dtype);
  const GatherParams params{launch.overlap, order, static_cast<uint4*>(dense),
                            ceil_div(rows.width * element_bytes, 16), rows};
  const int columns = ceil_div(params.chunks, kThreads);
  const int resident = ceil_div(kCtasPerSm * device_facts(device).sm_count, columns);
  const LaunchShape shape{dim3(columns, std::min(rows.count, resident)), kThreads};
  return element_bytes == 1
             ? launch_kernel<gather_rows<uint8_t>>(params, shape, device, launch.stream)
             : launch_kernel<gather_rows<uint16_t>>(params, shape, device, launch.stream);
}

}  // namespace quantern
