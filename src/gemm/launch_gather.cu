// Copies tokens that TMA cannot read, or that an act-order weight takes in another order.
#include <algorithm>

#include <cute/arch/copy_sm80.hpp>

#include "device/overlap.cuh"
#include "device/vector.cuh"
#include "gemm/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

constexpr int kWordThreads = 128;
constexpr int kStagingThreads = 256;
/// As many as fit beside a GEMM, less one for the next call's.
constexpr int kWordCtasPerSm = 2;
/// From this many for each SM, it pays to read whole rows first.
constexpr int kStagedElements = 1024;
constexpr int kStagedBytes = 32 << 10;

struct GatherParams {
  Overlap overlap;
  const int32_t* order;
  uint8_t* dense;
  int pitch;  ///< In elements.
  int rows_per_cta;
  Rows rows;

  /// Negative for padding. No order, however wrong, leaves a row.
  __device__ int source_of(int column) const {
    if (column >= rows.width) return -1;
    return order == nullptr ? column : min(max(__ldca(order + column), 0), rows.width - 1);
  }
};

/// A thread takes the same 4 bytes of every few rows. It needs no shared memory, so a GEMM can load
/// its weights meanwhile.
template <class Bits>
__global__ void __launch_bounds__(kWordThreads)
    gather_words(const __grid_constant__ GatherParams params) {
  constexpr int kPerWord = 4 / sizeof(Bits);
  const Rows& rows = params.rows;
  const int first = (blockIdx.x * kWordThreads + threadIdx.x) * kPerWord;
  await_weights(params.overlap);
  release_successor(params.overlap);
  int sources[kPerWord];
#pragma unroll
  for (int i = 0; i < kPerWord; ++i) sources[i] = params.source_of(first + i);
  await_inputs();
  if (first >= params.pitch) return;
#pragma unroll 1
  for (int row = blockIdx.y; row < rows.count; row += gridDim.y) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < kPerWord; ++i) {
      if (sources[i] >= 0) word |= __ldca(&rows.at<Bits>(row, sources[i])) << 8 * sizeof(Bits) * i;
    }
    *reinterpret_cast<uint32_t*>(params.dense +
                                 (int64_t{row} * params.pitch + first) * sizeof(Bits)) = word;
  }
}

/// A CTA reads a few rows of 16-bit values into shared memory, and picks from there.
__global__ void __launch_bounds__(kStagingThreads)
    gather_staged(const __grid_constant__ GatherParams params) {
  const int first_row = blockIdx.x * params.rows_per_cta;
  const int count = min(params.rows_per_cta, params.rows.count - first_row);
  const int first = threadIdx.x * kVector;
  constexpr int kStep = kStagingThreads * kVector;
  auto* const staged = reinterpret_cast<uint16_t*>(shared_base());
  if (params.order != nullptr) {
    for (int column = first; column < params.rows.width; column += kStep)
      prefetch_to_l2(params.order + column);
  }
  await_inputs();
  for (int row = 0; row < count; ++row) {
    uint16_t* const start = &params.rows.at<uint16_t>(first_row + row, 0);
    const RowAccess<uint16_t, RowLayout::kAny> input(start, params.rows.column_stride, 0);
    for (int column = first; column < params.pitch; column += kStep) {
      auto& target = *reinterpret_cast<uint4*>(staged + row * params.pitch + column);
      if (params.rows.vectorizable() && column + kVector <= params.rows.width) {
        cute::SM80_CP_ASYNC_CACHEGLOBAL<uint4>::copy(
            *reinterpret_cast<const uint4*>(start + column), target);
      } else {
        target = reinterpret_bits<uint4>(input.load(column, params.rows.width - column));
      }
    }
  }
  cute::cp_async_fence();
  cute::cp_async_wait<0>();
  __syncthreads();
  release_successor(params.overlap);

  auto* const dense = reinterpret_cast<uint16_t*>(params.dense) + int64_t{first_row} * params.pitch;
  for (int column = first; column < params.pitch; column += kStep) {
    int sources[kVector];
#pragma unroll
    for (int i = 0; i < kVector; ++i) sources[i] = max(params.source_of(column + i), 0);
    for (int start = 0; start < count * params.pitch; start += params.pitch) {
      const auto pair = [&](int i) {
        return staged[start + sources[i]] | uint32_t{staged[start + sources[i + 1]]} << 16;
      };
      *reinterpret_cast<uint4*>(dense + start + column) = {pair(0), pair(2), pair(4), pair(6)};
    }
  }
}

}  // namespace

Status launch_gather_rows(const Rows& rows, const int32_t* order, void* dense, Device device,
                          const Launch& launch) {
  const DeviceFacts& facts = device_facts(device);
  const int element_bytes = size_in_bytes(rows.dtype);
  const int row_bytes = round_up(rows.width * element_bytes, 16);
  GatherParams params{
      launch.overlap, order, static_cast<uint8_t*>(dense), row_bytes / element_bytes, 1, rows};
  const bool small = int64_t{rows.count} * rows.width <= int64_t{kStagedElements} * facts.sm_count;
  if (element_bytes == 2 && row_bytes <= facts.shared_bytes_per_cta && !small) {
    params.rows_per_cta =
        std::max(std::min(kStagedBytes / row_bytes, rows.count / (4 * facts.sm_count)), 1);
    const LaunchShape shape{dim3(ceil_div(rows.count, params.rows_per_cta)), kStagingThreads, 1,
                            params.rows_per_cta * row_bytes};
    return launch_kernel<gather_staged>(params, shape, device, launch.stream);
  }
  const int columns = ceil_div(row_bytes, 4 * kWordThreads);
  const int ctas = (small ? kWordCtasPerSm : 16) * facts.sm_count;
  const LaunchShape shape{dim3(columns, std::clamp(ctas / columns, 1, rows.count)), kWordThreads};
  return element_bytes == 1
             ? launch_kernel<gather_words<uint8_t>>(params, shape, device, launch.stream)
             : launch_kernel<gather_words<uint16_t>>(params, shape, device, launch.stream);
}

}  // namespace quantern
