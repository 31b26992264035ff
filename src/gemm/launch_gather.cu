// Copies tokens that TMA cannot read, or that an act-order weight takes in another order.
#include <algorithm>

#include <cute/arch/copy_sm80.hpp>

#include "device/architecture.cuh"
#include "device/overlap.cuh"
#include "device/vector.cuh"
#include "gemm/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

constexpr int kDirectThreads = 128;
constexpr int kMaxStagingThreads = 1024;
constexpr int kStagingWords = 4;

/// Other SMs hold only 1536 threads.
constexpr int kStagingCtas =
    kArchitecture == 80 || (kArchitecture >= 90 && kArchitecture < 110) ? 2 : 1;

struct GatherParams {
  Overlap overlap;
  const int32_t* order;
  uint32_t* dense;
  int words;  ///< In a dense row.
  int rows_per_cta;
  Rows rows;
};

/// Where the elements of a thread's `kWords` words of any dense row come from.
template <class Bits, int kWords>
class Picker {
 public:
  /// Reads the order. None, however wrong, leaves a row, and padding repeats a column.
  __device__ Picker(const GatherParams& params, int part)
      : first_(part * kWords * blockDim.x + threadIdx.x) {
    const unsigned last = params.rows.width - 1;
#pragma unroll
    for (int i = 0; i < kWords * kPerWord; ++i) {
      const unsigned column = min(word(i / kPerWord) * kPerWord + i % kPerWord, last);
      sources_[i] = params.order == nullptr ? column : min(__ldca(params.order + column), last);
    }
  }

  /// `read(column)` gives an element of the row.
  template <class Read>
  __device__ void fill(const GatherParams& params, int row, Read read) const {
    uint32_t values[kWords] = {};
#pragma unroll
    for (int i = 0; i < kWords * kPerWord; ++i) {
      values[i / kPerWord] |= uint32_t{read(sources_[i])} << 8 * sizeof(Bits) * (i % kPerWord);
    }
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if (word(i) < params.words) params.dense[int64_t{row} * params.words + word(i)] = values[i];
    }
  }

 private:
  static constexpr int kPerWord = 4 / sizeof(Bits);

  __device__ int word(int index) const { return first_ + index * blockDim.x; }

  int first_;
  int sources_[kWords * kPerWord];
};

/// Needs no shared memory, so a GEMM can load its weights meanwhile. The grid is (parts, rows).
template <class Bits>
__global__ void __launch_bounds__(kDirectThreads)
    gather_directly(const __grid_constant__ GatherParams params) {
  await_weights(params.overlap);
  const Picker<Bits, 1> picker(params, blockIdx.x);
  await_inputs();
  // Any sooner, and the loads of the next GEMMs would queue up in front of these.
  release_successor(params.overlap);
#pragma unroll 1
  for (int row = blockIdx.y; row < params.rows.count; row += gridDim.y) {
    picker.fill(params, row,
                [&](int column) { return __ldca(&params.rows.at<Bits>(row, column)); });
  }
}

__device__ void stage_row(const Rows& rows, int row, uint16_t* staged) {
  uint16_t* const start = &rows.at<uint16_t>(row, 0);
  const RowAccess<uint16_t, RowLayout::kAny> input(start, rows.column_stride, 0);
  for (int column = threadIdx.x * kVector; column < rows.width; column += blockDim.x * kVector) {
    auto& target = *reinterpret_cast<uint4*>(staged + column);
    if (rows.vectorizable() && column + kVector <= rows.width) {
      cute::SM80_CP_ASYNC_CACHEGLOBAL<uint4>::copy(*reinterpret_cast<const uint4*>(start + column),
                                                   target);
    } else {
      target = reinterpret_bits<uint4>(input.load(column, rows.width - column));
    }
  }
}

/// Reads whole rows of 16-bit values into shared memory, and picks from there. The grid is (sets of
/// rows, parts).
__global__ void __launch_bounds__(kMaxStagingThreads, kStagingCtas)
    gather_staged(const __grid_constant__ GatherParams params) {
  const int first_row = blockIdx.x * params.rows_per_cta;
  const int count = min(params.rows_per_cta, params.rows.count - first_row);
  const auto staged = [&](int row) {
    return reinterpret_cast<uint16_t*>(shared_base()) + 2 * params.words * row;
  };
  await_weights(params.overlap);
  Picker<uint16_t, kStagingWords> picker(params, blockIdx.y);
  await_inputs();
  for (int row = 0; row < count; ++row) stage_row(params.rows, first_row + row, staged(row));
  cute::cp_async_fence();
  cute::cp_async_wait<0>();
  __syncthreads();
  release_successor(params.overlap);

  for (int part = blockIdx.y;; picker = {params, part}) {
    for (int row = 0; row < count; ++row) {
      picker.fill(params, first_row + row, [&](int column) { return staged(row)[column]; });
    }
    part += gridDim.y;
    if (part * kStagingWords * blockDim.x >= params.words) return;
  }
}

Status launch_staged(GatherParams params, Device device, CUstream_st* stream) {
  constexpr int kMostBytes = 32 << 10;
  constexpr int kLeastThreads = 256;
  const DeviceFacts& facts = device_facts(device);
  const int row_bytes = 4 * params.words;
  params.rows_per_cta =
      std::max(std::min(kMostBytes / row_bytes, params.rows.count / (4 * facts.sm_count)), 1);
  const int sets = ceil_div(params.rows.count, params.rows_per_cta);
  const int ctas_per_sm = ceil_div(sets, facts.sm_count);
  const int shares = ceil_div(params.words, kStagingWords);
  const int parts = std::clamp(facts.sm_count / sets, 1, ceil_div(shares, kLeastThreads));
  const int threads =
      std::min({ceil_div(shares, parts), 2 * kMaxStagingThreads / ctas_per_sm, kMaxStagingThreads});
  // With less, the CTAs would crowd onto the few SMs that the previous kernel leaves idle.
  const int slot = facts.shared_bytes_per_cta / (ctas_per_sm + 1) + 1;
  const LaunchShape shape{dim3(sets, parts),
                          dim3(std::max(round_up(threads, kWarpSize), kLeastThreads)), 1,
                          std::max(params.rows_per_cta * row_bytes, slot)};
  return launch_kernel<gather_staged>(params, shape, device, stream);
}

}  // namespace

Status launch_gather_rows(const Rows& rows, const int32_t* order, void* dense, int row_bytes,
                          Device device, const Launch& launch) {
  // Scattered loads take a cycle each, so from this many on each SM it pays to stage them.
  constexpr int64_t kStagedElements = 512;
  const DeviceFacts& facts = device_facts(device);
  const int element_bytes = size_in_bytes(rows.dtype);
  const GatherParams params{launch.overlap, order, static_cast<uint32_t*>(dense),
                            row_bytes / 4,  1,     rows};
  const bool small = int64_t{rows.count} * rows.width <= kStagedElements * facts.sm_count;
  if (element_bytes == 2 && row_bytes <= facts.shared_bytes_per_cta && !small) {
    return launch_staged(params, device, launch.stream);
  }
  const int parts = ceil_div(params.words, kDirectThreads);
  const int ctas = (small ? 2 : 16) * facts.sm_count;  // Two fit beside a GEMM.
  const LaunchShape shape{dim3(parts, std::clamp(ctas / parts, 1, rows.count)), kDirectThreads};
  return element_bytes == 1
             ? launch_kernel<gather_directly<uint8_t>>(params, shape, device, launch.stream)
             : launch_kernel<gather_directly<uint16_t>>(params, shape, device, launch.stream);
}

}  // namespace quantern
