// Scales whose groups span rows: those of weight blocks, and that of a whole tensor.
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
  __shared__ uint32_t piece_peak;
  if (threadIdx.x == 0) piece_peak = 0;
  __syncthreads();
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
    uint32_t batch_peak = peak_of<kLoadsInFlight>(vectors);
    if (problem.scaling == Scaling::kTensor && batch_peak >= kFloatExponentMask) {
      batch_peak = 0;
#pragma unroll
      for (const Vector<T>& vector : vectors) {
#pragma unroll
        for (const float value : widen(vector).at)
          batch_peak = max(batch_peak, finite_magnitude_bits(value));
      }
    }
    peak = max(peak, batch_peak);
  }
  peak = __reduce_max_sync(~0U, peak);
  if (lane_index() == 0) atomicMax(&piece_peak, peak);
  __syncthreads();
  if (threadIdx.x > 0) return;

  const Coding coding = coding_of({piece_peak}, grid.format, problem.power_of_two);
  if (params.combines) {
    // A scale rises with its peak, and positive floats order like their bits.
    atomicMax(&grid.scales.at<uint32_t>(0, 0), __float_as_uint(coding.by_scale.divisor()));
  } else {
    ScaleRow(grid, piece_row).store(piece_column, coding, grid.format);
  }
}

}  // namespace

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
