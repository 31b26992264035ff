// Scales whose groups span rows: those of weight blocks, and that of a whole tensor. A small tensor
// gets its codes from the same kernel.
#include <algorithm>
#include <bit>

#include "device/overlap.cuh"
#include "device/quantize.cuh"
#include "rowwise/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

constexpr int kThreads = 512;
constexpr int kLoadsInFlight = 4;
/// What a CTA takes of a tensor with one scale.
constexpr int kPieceValues = 2 * kLoadsInFlight * kThreads * kVector;

/// A CTA takes a piece of the input: a whole group, or a part of the only one.
struct ScalesParams {
  Overlap overlap;
  int piece_rows;
  int piece_columns;
  int pieces_in_row;
  Divisor by_piece_vectors;
  bool combines;
  RowProblem problem;
};

/// The peak of a thread's vectors. A tensor's leaves out what is not finite.
template <class T>
__device__ uint32_t batch_peak(const Vector<T> (&vectors)[kLoadsInFlight], Scaling scaling) {
  uint32_t peak = peak_of<kLoadsInFlight>(vectors);
  if (scaling != Scaling::kTensor || peak < kFloatExponentMask) return peak;
  peak = 0;
#pragma unroll
  for (const Vector<T>& vector : vectors) {
#pragma unroll
    for (const float value : widen(vector).at) peak = max(peak, finite_magnitude_bits(value));
  }
  return peak;
}

/// All kThreads call this once.
__device__ uint32_t max_over_cta(uint32_t value) {
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ uint32_t of_warps[kWarps];
  value = __reduce_max_sync(~0U, value);
  if (lane_index() == 0) of_warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return __reduce_max_sync(~0U, of_warps[threadIdx.x % kWarps]);
}

__global__ void clear_scale(const __grid_constant__ ScalesParams params) {
  await_weights(params.overlap);
  release_successor(params.overlap);
  await_inputs();
  params.problem.grid.scales.at<float>(0, 0) = 0;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    find_scales(const __grid_constant__ ScalesParams params) {
  const RowProblem& problem = params.problem;
  const ScaleGrid& grid = problem.grid;
  const int piece_row = blockIdx.x / params.pieces_in_row;
  const int piece_column = blockIdx.x % params.pieces_in_row;
  const int first_row = piece_row * params.piece_rows;
  const int rows = min(params.piece_rows, problem.rows - first_row);
  const int row_vectors = params.piece_columns / kVector;
  await_weights(params.overlap);
  release_successor(params.overlap);
  await_inputs();

  uint32_t peak = 0;
  for (int first = threadIdx.x; first < rows * row_vectors; first += kLoadsInFlight * kThreads) {
    Vector<T> vectors[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int index = first + i * kThreads;
      const int row = params.by_piece_vectors.divide(index);
      const int column =
          piece_column * params.piece_columns + (index - row * row_vectors) * kVector;
      vectors[i] = RowAccess<T, RowLayout::kAny>(problem.tensors.input, first_row + row, column)
                       .load(0, row < rows ? problem.width - column : 0);
    }
    peak = max(peak, batch_peak(vectors, problem.scaling));
  }
  peak = max_over_cta(peak);
  if (threadIdx.x > 0) return;

  const Coding coding = coding_of({peak}, grid.format, problem.power_of_two);
  if (params.combines) {
    // A scale rises with its peak, and positive floats order like their bits.
    atomicMax(&grid.scales.at<uint32_t>(0, 0), __float_as_uint(coding.by_scale.divisor()));
  } else {
    ScaleRow(grid, piece_row).store(piece_column, coding, grid.format);
  }
}

struct SmallTensorParams {
  Overlap overlap;
  int vectors;
  CodeFormat format;
  bool power_of_two;
  void* input;
  uint8_t* codes;
  float* scale;
};

/// Every CTA finds the whole tensor's scale for itself, and each thread then encodes a vector.
template <class T>
__global__ void __launch_bounds__(kThreads)
    quantize_small_tensor(const __grid_constant__ SmallTensorParams params) {
  const RowAccess<T, RowLayout::kAligned> input(static_cast<BitsOf<T>*>(params.input), 1, 0);
  const auto load = [&](int index) { return input.load(index * kVector, params.vectors - index); };
  const int own = blockIdx.x * kThreads + threadIdx.x;
  await_weights(params.overlap);
  release_successor(params.overlap);
  await_inputs();

  const Vector<T> values = load(own);
  uint32_t peak = 0;
#pragma unroll 1
  for (int first = threadIdx.x; first < params.vectors; first += kLoadsInFlight * kThreads) {
    Vector<T> vectors[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) vectors[i] = load(first + i * kThreads);
    peak = max(peak, batch_peak(vectors, Scaling::kTensor));
  }
  const Coding coding = coding_of({max_over_cta(peak)}, params.format, params.power_of_two);
  if (own >= params.vectors) return;

  const float scale = coding.by_scale.divisor();
  if (own == 0) *params.scale = scale;
  // Infinite values lie outside the extent, as under a static scale.
  const Codes codes = encode_given(values, params.format == CodeFormat::kFp8, scale);
  RowAccess<uint8_t, RowLayout::kAligned>(params.codes, 1, 0).store(own * kVector, kVector, codes);
}

}  // namespace

Status launch_small_tensor(const RowProblem& problem, Device device, const Launch& launch) {
  const SmallTensorParams params{.overlap = launch.overlap,
                                 .vectors = problem.rows * problem.width / kVector,
                                 .format = problem.grid.format,
                                 .power_of_two = problem.power_of_two,
                                 .input = problem.tensors.input.data,
                                 .codes = static_cast<uint8_t*>(problem.tensors.codes.data),
                                 .scale = static_cast<float*>(problem.grid.scales.data)};
  const LaunchShape shape{unsigned(ceil_div(params.vectors, kThreads)), kThreads};
  return with_element(problem.tensors.input.dtype, [&]<class T>() {
    return launch_kernel<quantize_small_tensor<T>>(params, shape, device, launch.stream);
  });
}

Status launch_find_scales(const RowProblem& problem, Device device, const Launch& launch) {
  const ScaleGrid& grid = problem.grid;
  const int columns = std::min(round_up(grid.group_columns, kVector), kPieceValues);
  const int rows = std::min(grid.group_rows, kPieceValues / columns);
  const int pieces_in_row = std::max(ceil_div(problem.width, columns), 1);
  const unsigned pieces = unsigned(std::max(ceil_div(problem.rows, rows), 1)) * pieces_in_row;
  ScalesParams params{.overlap = launch.overlap,
                      .piece_rows = rows,
                      .piece_columns = columns,
                      .pieces_in_row = pieces_in_row,
                      .by_piece_vectors = Divisor(columns / kVector),
                      .combines = rows < grid.group_rows || columns < grid.group_columns,
                      .problem = problem};
  if (params.combines) {
    params.overlap = launch.overlap.step(0, 2);
    QUANTERN_TRY(launch_kernel<clear_scale>(params, {1, 1}, device, launch.stream));
    params.overlap = launch.overlap.step(1, 2);
  }
  return with_element(problem.tensors.input.dtype, [&]<class T>() {
    return launch_kernel<find_scales<T>>(params, {pieces, kThreads}, device, launch.stream);
  });
}

}  // namespace quantern
