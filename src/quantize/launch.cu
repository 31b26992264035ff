#include <algorithm>
#include <bit>

#include "device/overlap.cuh"
#include "device/quantize.cuh"
#include "quantize/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

constexpr int kThreads = 128;

struct QuantizeParams {
  Overlap overlap;
  QuantizeProblem problem;
};

/// Groups within a row. A thread takes one chunk; a CTA is blockDim.y rows of blockDim.x chunks.
__global__ void __launch_bounds__(kThreads)
    quantize_rows(const __grid_constant__ QuantizeParams params) {
  const QuantizeProblem& problem = params.problem;
  const int row = blockIdx.x * blockDim.y + threadIdx.y;
  const int chunk = blockIdx.y * blockDim.x + threadIdx.x;
  const int column = chunk * kChunk - problem.column_offset;
  const int lanes = problem.group_columns / kChunk;
  const int group = lanes == 8 ? chunk / 8 : chunk / 4;
  await_weights(params.overlap);
  release_successor(params.overlap);

  const RowReader reader(problem.input, row);
  const bool has_group = row < problem.input.count && group < problem.scales.width;
  const int code_count = pinned(has_group && column >= 0 ? problem.codes.width - column : 0);
  const int vector_store = pinned(int(problem.codes.vectorizable && code_count >= kChunk));
  uint8_t* codes = pinned(&problem.codes.at<uint8_t>(row, column));
  float* scale =
      pinned(has_group && chunk == group * lanes ? &problem.scales.at<float>(row, group) : nullptr);

  reader.prefetch(column);
  await_inputs();
  const QuantizedChunk result =
      quantize_chunk(reader.load(column), problem.input.dtype, lanes, problem.power_of_two);
  if (scale != nullptr) __stwb(scale, result.scale);
  if (vector_store) __stwb(reinterpret_cast<uint4*>(codes), result.codes);
  if (vector_store) return;
  const uint32_t words[] = {result.codes.x, result.codes.y, result.codes.z, result.codes.w};
#pragma unroll
  for (int i = 0; i < kChunk; ++i, codes += problem.codes.column_stride) {
    if (i < code_count) *codes = words[i / 4] >> (i % 4 * 8);
  }
}

/// Weight blocks, a CTA each. This runs once per layer, so it is plain rather than fast.
__global__ void __launch_bounds__(kThreads)
    quantize_blocks(const __grid_constant__ QuantizeParams params) {
  const QuantizeProblem& problem = params.problem;
  const Rows& input = problem.input;
  const int scale_row = blockIdx.x / problem.scales.width;
  const int scale_column = blockIdx.x % problem.scales.width;
  const int column = scale_column * kBlock + threadIdx.x % kBlock;
  const int end_row = column < input.width ? min((scale_row + 1) * kBlock, input.count) : 0;
  const auto for_each_value = [&](auto visit) {
    for (int row = scale_row * kBlock + threadIdx.x / kBlock; row < end_row;
         row += kThreads / kBlock) {
      visit(row, input.dtype == DType::kFloat32
                     ? input.at<float>(row, column)
                     : widen(input.at<uint16_t>(row, column), input.dtype));
    }
  };

  __shared__ uint32_t block_peak;
  if (threadIdx.x == 0) block_peak = 0;
  __syncthreads();
  await_inputs();
  uint32_t peak = 0;
  for_each_value([&](int, float value) { peak = max(peak, magnitude_bits(value)); });
  atomicMax(&block_peak, peak);
  __syncthreads();

  const float scale = fp8_scale(block_peak, problem.power_of_two);
  if (threadIdx.x == 0) problem.scales.at<float>(scale_row, scale_column) = scale;
  for_each_value([&](int row, float value) {
    problem.codes.at<uint8_t>(row, column) = fp8_pair(value / scale, 0.0F);
  });
}

}  // namespace

Status quantize_on_gpu(const QuantizeProblem& problem, Device device, const Launch& launch) {
  const QuantizeParams params{launch.overlap, problem};
  if (problem.group_rows > 1) {
    const unsigned blocks = problem.scales.count * problem.scales.width;
    return launch_kernel<quantize_blocks>(params, {blocks, kThreads}, device, launch.stream);
  }
  // A warp's width wastes the fewest threads at the end of a row.
  const unsigned chunks = problem.scales.width * (problem.group_columns / kChunk);
  const unsigned width = std::min<unsigned>(std::bit_ceil(chunks), kWarpSize);
  const dim3 threads(width, kThreads / width);
  const dim3 grid(ceil_div<unsigned>(problem.input.count, threads.y), ceil_div(chunks, width));
  return launch_kernel<quantize_rows>(params, {grid, threads}, device, launch.stream);
}

}  // namespace quantern
