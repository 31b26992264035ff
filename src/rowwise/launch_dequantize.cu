#include <algorithm>
#include <bit>

#include "device/overlap.cuh"
#include "device/quantize.cuh"
#include "rowwise/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

constexpr int kThreads = 256;
constexpr int kVectors = 4;

struct DequantizeParams {
  Overlap overlap;
  DequantizeProblem problem;
};

__device__ __forceinline__ float code_value(const Codes& codes, int index, CodeFormat format) {
  const uint8_t code = codes.words[index / 4] >> index % 4 * 8;
  return format == CodeFormat::kFp8 ? widen_fp8(code) : int8_t(code);
}

/// A CTA is blockDim.y rows of blockDim.x threads, each of which takes kVectors vectors.
template <class T>
__global__ void __launch_bounds__(kThreads)
    dequantize_rows(const __grid_constant__ DequantizeParams params) {
  const DequantizeProblem& problem = params.problem;
  const ScaleGrid& grid = problem.grid;
  const int row = blockIdx.x * blockDim.y + threadIdx.y;
  const int origin = (blockIdx.y * kVectors * blockDim.x + threadIdx.x) * kVector;
  const int step = blockDim.x * kVector;
  const int left = row < problem.out.count ? problem.out.width - origin : 0;
  const RowAccess<uint8_t, RowLayout::kAny> input(problem.codes, row, origin);
  const RowAccess<T, RowLayout::kAny> out(problem.out, row, origin);
  const ScaleRow scales(grid, grid.by_group_rows.divide(row));
  await_weights(params.overlap);
  release_successor(params.overlap);
  await_inputs();

  Codes codes[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) codes[v] = input.load(v * step, left - v * step);
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (left <= v * step) return;
    const int column = origin + v * step;
    const auto decode = [&](auto group_of) {
      return make_vector<T>([&](int i) {
        return scales.value_of(code_value(codes[v], i, grid.format), group_of(i));
      });
    };
    out.store(
        v * step, left - v * step,
        grid.follows_vectors()
            ? decode([&](int) { return grid.group_of(column); })
            : decode([&](int i) { return grid.group_of(min(column + i, problem.out.width - 1)); }));
  }
}

}  // namespace

Status launch_dequantize(const DequantizeProblem& problem, Device device, const Launch& launch) {
  const unsigned row_threads = ceil_div(problem.out.width, kVectors * kVector);
  const unsigned width = std::min<unsigned>(std::bit_ceil(row_threads), kThreads);
  const dim3 threads(width, kThreads / width);
  const dim3 grid(ceil_div<unsigned>(problem.out.count, threads.y), ceil_div(row_threads, width));
  return with_element(problem.out.dtype, [&]<class T>() {
    return launch_kernel<dequantize_rows<T>>(DequantizeParams{launch.overlap, problem},
                                             {grid, threads}, device, launch.stream);
  });
}

}  // namespace quantern
