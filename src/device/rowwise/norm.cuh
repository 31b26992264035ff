// The RMSNorm prologue.
#pragma once

#include "device/rowwise/tile.cuh"

namespace quantern {

/// The sum of a tile's squares, in an order that the row's width alone fixes: each chunk, then a
/// tree over each segment, then a tree over each kSumFanIn segments, and those in turn.
template <class Shape>
class SumOfSquares {
 public:
  __device__ explicit SumOfSquares(const RowPlan& plan)
      : sums_(pinned(team_shared(plan, offsetof(TeamScratch, segment_sums)))),
        own_sum_(pinned(sums_ + threadIdx.x / kWarpSize * 4)),
        warps_(pinned(blockDim.x / kWarpSize)) {
    if (warps_ > 1 && threadIdx.x < kSumFanIn)
      shared_at<float>(sums_)[segments() + threadIdx.x] = 0;
  }

  __device__ float of(const Tile<Shape>& tile) const {
    float sums[Shape::kChunks];
#pragma unroll
    for (int chunk = 0; chunk < Shape::kChunks; ++chunk) {
      sums[chunk] = squares_of(tile.vectors[2 * chunk]) + squares_of(tile.vectors[2 * chunk + 1]);
    }
    if (warps_ <= 1) {
      add_over_lanes(sums, blockDim.x);
      return Shape::kChunks == 1 ? sums[0] : sums[0] + sums[Shape::kChunks - 1];
    }
    add_over_lanes(sums, kWarpSize);
#pragma unroll
    for (int chunk = 0; chunk < Shape::kChunks; ++chunk) {
      if (lane_index() == 0) shared_at<float>(own_sum_)[chunk * warps_] = sums[chunk];
    }
    __syncthreads();
    float total = sum_from(0);
#pragma unroll 1
    for (int first = kSumFanIn; first < segments(); first += kSumFanIn) total += sum_from(first);
    if (Shape::kGeneral) __syncthreads();  // The next tile reuses the scratch.
    return total;
  }

 private:
  __device__ int segments() const { return Shape::kChunks * warps_; }

  __device__ static float squares_of(const Vector<typename Shape::T>& vector) {
    float sum = 0;
#pragma unroll
    for (const float value : widen(vector).at) sum = fmaf(value, value, sum);
    return sum;
  }

  __device__ static void add_over_lanes(float (&sums)[Shape::kChunks], int lanes) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance >= kOctet && distance >= lanes) break;
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(~0U, sum, distance);
    }
  }

  __device__ float sum_from(int segment) const {
    static_assert(kSumFanIn == 16);
    const auto sum_of = [](float4 quad) { return (quad.x + quad.y) + (quad.z + quad.w); };
    const float4* quads = shared_at<float4>(sums_ + 4 * segment);
    return sum_of({sum_of(quads[0]), sum_of(quads[1]), sum_of(quads[2]), sum_of(quads[3])});
  }

  SharedAddress sums_;
  SharedAddress own_sum_;
  int warps_;
};

template <class Shape, bool kWide>
class NormPrologue {
 public:
  using T = typename Shape::T;
  static constexpr bool kSurveysRow = true;

  __device__ NormPrologue(const RowParams& params, const Place& place)
      : params_(params),
        norm_(params.problem.norm),
        input_(tensors().input, place),
        residual_(tensors().second, place),
        weights_(tensors().weight, {}, place.origin()) {}

  __device__ void prefetch(const Place& place, int rows_ahead) const {
    input_.prefetch(place, rows_ahead);
    residual_.prefetch(place.only_if(tensors().second.present()), rows_ahead);
  }

  /// Only with Overlap::early_weights, before the wait.
  __device__ void load_weights(const Place& place) {
    if (kLoadsWeightsFirst) preload_weights(place);
  }

  __device__ void load(const Place& place) {
    tile_ = input_.load(place);
    addend_ = residual_.load(place.only_if(tensors().second.present()));
    if (kLoadsWeightsFirst && !params_.overlap.early_weights) preload_weights(place);
  }

  __device__ void survey(const Place& place) {
    const SumOfSquares<Shape> squares(params_.plan);
    if (tensors().second.present()) {
#pragma unroll
      for (int v = 0; v < Shape::kVectors; ++v)
        tile_.vectors[v] = tile_.vectors[v] + addend_.vectors[v];
      sum(place).store(place, tile_);
    }
    if (kPreloadsWeights && !kLoadsWeightsFirst) preload_weights(place);
    squares_ += squares.of(tile_);
    if constexpr (!kLoadsWeightsFirst) {
      // Keeping the widened values as well would take twice the registers again.
#pragma unroll
      for (Vector<T>& vector : tile_.vectors) {
#pragma unroll
        for (uint32_t& word : vector.words) word = pinned(word);
      }
    }
  }

  __device__ void reload(const Place& place) {
    tile_ = tensors().second.present() ? sum(place).load(place) : input_.load(place);
  }

  __device__ Tile<Shape> apply(const Place& place) const {
    Tile<Shape> tile = tile_;
    const float factor = rsqrtf(fmaf(squares_, norm_.inverse_width, norm_.eps));
#pragma unroll
    for (int v = 0; v < Shape::kVectors; ++v) {
      Vector<T>& vector = tile.vectors[v];
      const Vector<T> own_weights = kPreloadsWeights
                                        ? preloaded_.vectors[v]
                                        : weights_.load(place.only_if(has_own_weights()), v);
      const Floats values = widen(vector);
      vector = make_vector<T>([&](int i) { return values.at[i] * factor; });
      if constexpr (kWide) {
        const TileAccess<Shape, float> fp32_weights(tensors().weight, {}, place.origin());
        const Floats weights =
            has_own_weights() ? widen(own_weights) : widen(fp32_weights.load(place, v));
        const Floats units = widen(vector);
        vector = norm_.rounds_once
                     ? make_vector<T>([&](int i) {
                         return values.at[i] * factor * (norm_.weight_offset + weights.at[i]);
                       })
                     : make_vector<T>([&](int i) { return units.at[i] * weights.at[i]; });
      } else if (tensors().weight.present()) {
        vector = vector * own_weights;
      }
    }
    return tile;
  }

 private:
  /// The weights load with the row, or before the wait, where there are registers for both.
  /// Otherwise they load behind the sum.
  static constexpr bool kPreloadsWeights = !Shape::kGeneral && sizeof(T) == 2;
  static constexpr bool kLoadsWeightsFirst =
      kPreloadsWeights && Shape::kChunks == 1 && Shape::kLayout == RowLayout::kAligned;

  __device__ const auto& tensors() const { return Shape::tensors(params_); }
  __device__ TileAccess<Shape> sum(const Place& place) const { return {tensors().sum, place}; }
  __device__ void preload_weights(const Place& place) {
    preloaded_ = weights_.load(place.only_if(has_own_weights()));
  }
  __device__ bool has_own_weights() const {
    return kWide ? !norm_.has_wider_weights : tensors().weight.present();
  }

  const RowParams& params_;
  const NormOptions& norm_;
  TileAccess<Shape> input_;
  TileAccess<Shape> residual_;
  TileAccess<Shape> weights_;
  Tile<Shape> preloaded_;
  Tile<Shape> tile_;
  Tile<Shape> addend_;
  float squares_ = -0.0F;
};

}  // namespace quantern
