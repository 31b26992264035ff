// The part of a row that a team of threads holds in registers.
//
// An octet of lanes holds 128 columns: each lane a vector of the first 64 and one of the second, so
// that every load and store covers whole sectors. A thread's second chunk lies one team further on.
#pragma once

#include "device/vector.cuh"
#include "quantern/launch.h"
#include "rowwise/plan.h"

namespace quantern {

/// A kernel waits for each line of these that it touches first, so all that the variants which are
/// not general read lies together at the start.
struct RowParams {
  Overlap overlap;
  Divisor by_column_ctas;
  Divisor by_run_rows;
  RowPlan plan;
  RowProblem problem;
};

/// What one kernel is compiled for.
template <class Value, size_t kVariantIndex>
struct TileShape {
  using T = Value;
  static constexpr RowLayout kLayout = kRowVariants[kVariantIndex].layout;
  static constexpr bool kGeneral = kRowVariants[kVariantIndex].general();
  static constexpr int kChunks = kRowVariants[kVariantIndex].chunks;
  static constexpr int kVectors = 2 * kChunks;
  static constexpr bool kAnyOutput = !kRowVariants[kVariantIndex].output;
  static constexpr Scaling kScaling =
      kRowVariants[kVariantIndex].output.value_or(RowOutput{}).scaling;
  static constexpr CodeFormat kFormat =
      kRowVariants[kVariantIndex].output.value_or(RowOutput{}).format;

  __device__ static const auto& tensors(const RowParams& params) {
    if constexpr (kGeneral) {
      return params.problem.tensors;
    } else {
      return params.plan.tensors;
    }
  }
  __device__ static Scaling scaling(const RowProblem& problem) {
    return kAnyOutput ? problem.scaling : kScaling;
  }
  __device__ static CodeFormat format(const RowProblem& problem) {
    return kAnyOutput ? problem.grid.format : kFormat;
  }
};

/// A thread's share of a tile.
template <class Shape, class T = typename Shape::T>
struct Tile {
  Vector<T> vectors[Shape::kVectors];
};

/// A row's number, and for the variants that are not general its place in RowPlan::run_rows.
struct RowIndex {
  int row;
  unsigned inner;
  unsigned outer;
};

template <class Bits>
__device__ __forceinline__ Bits* row_start(const RowRuns& rows, RowIndex index) {
  return static_cast<Bits*>(rows.data) +
         (uint64_t{index.inner} * rows.row_stride + uint64_t{index.outer} * rows.run_stride);
}

/// Where a thread's vectors of one tile lie.
class Place {
 public:
  /// A thread without a row only keeps the others company.
  __device__ Place(const RowParams& params, int row, bool has_row, int tile_start, int tile_end)
      : tile_start_(tile_start),
        origin_(tile_start + threadIdx.x / kOctet * kBlock + threadIdx.x % kOctet * kVector),
        end_(has_row ? tile_end : 0) {
    const unsigned outer = params.by_run_rows.divide(row);
    index_ = {row, row - outer * params.plan.run_rows, outer};
  }

  /// The same thread's place `tiles` tiles further on.
  __device__ Place after(int tiles, const RowParams& params) const {
    Place place = *this;
    const int columns = tiles * params.plan.tile_columns;
    place.step_ += tiles;
    place.advance_ += columns;
    if (tiles > 0 && end_ > 0) place.end_ = min(params.problem.width, end_ + columns);
    return place;
  }

  /// For a tensor that may be absent. Masked loads, unlike a branch, go out with the others.
  __device__ Place only_if(bool present) const {
    Place place = *this;
    place.end_ = present ? end_ : 0;
    return place;
  }

  __device__ RowIndex index() const { return index_; }
  /// How many tiles the team has behind it.
  __device__ int step() const { return step_; }
  /// The column of the thread's first vector in its first tile.
  __device__ int origin() const { return origin_; }
  __device__ int from_origin(unsigned vector) const {
    return advance_ + vector / 2 * kChunk * blockDim.x + vector % 2 * (kBlock / 2);
  }
  /// Negative for a vector that lies before the row, in the first group of a shard.
  __device__ int column(int vector) const { return origin_ + from_origin(vector); }
  __device__ bool holds(int vector) const { return unsigned(column(vector)) < unsigned(end_); }
  __device__ int end() const { return end_; }
  __device__ int tile_width() const { return end_ - tile_start_ - advance_; }

 private:
  RowIndex index_;
  int tile_start_;
  int origin_;
  int end_;
  int step_ = 0;
  int advance_ = 0;
};

/// A thread's loads and stores of one tensor.
template <class Shape, class T = typename Shape::T>
class TileAccess {
 public:
  __device__ TileAccess(const Rows& rows, RowIndex index, int origin)
      : access_(rows, index.row, origin) {}
  __device__ TileAccess(const RowRuns& rows, RowIndex index, int origin)
      : access_(row_start<BitsOf<T>>(rows, index), 1, origin), row_stride_(rows.row_stride) {}
  template <class Tensor>
  __device__ TileAccess(const Tensor& rows, const Place& place)
      : TileAccess(rows, place.index(), place.origin()) {}

  /// For the row that lies `rows_ahead` further on in its run. A prefetch brings a whole line, so
  /// the lanes of an octet share out its vectors.
  __device__ void prefetch(const Place& place, unsigned rows_ahead) const {
    const unsigned vector = threadIdx.x % Shape::kVectors;
    if (place.holds(vector)) {
      access_.prefetch(place.from_origin(vector), uint64_t{rows_ahead} * row_stride_);
    }
  }

  __device__ Vector<T> load(const Place& place, int vector) const {
    return access_.load(place.from_origin(vector), count(place, vector));
  }
  __device__ Tile<Shape, T> load(const Place& place) const {
    Tile<Shape, T> tile;
#pragma unroll
    for (int v = 0; v < Shape::kVectors; ++v) tile.vectors[v] = load(place, v);
    return tile;
  }

  __device__ void store(const Place& place, int vector, const Vector<T>& values) const {
    access_.store(place.from_origin(vector), count(place, vector), values);
  }
  __device__ void store(const Place& place, const Tile<Shape, T>& tile) const {
#pragma unroll
    for (int v = 0; v < Shape::kVectors; ++v) store(place, v, tile.vectors[v]);
  }

 private:
  __device__ static int count(const Place& place, int vector) {
    if (!place.holds(vector)) return 0;
    return Shape::kLayout == RowLayout::kAligned ? kVector : place.end() - place.column(vector);
  }

  RowAccess<T, Shape::kLayout> access_;
  uint32_t row_stride_ = 0;
};

/// Only a team of several warps, or one that has Hadamard passes, has shared memory.
__device__ __forceinline__ SharedAddress team_shared(const RowPlan& plan, int offset) {
  return shared_address(threadIdx.y * plan.team_shared_bytes + offset);
}

}  // namespace quantern
