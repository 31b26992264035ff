// The last step of the row kernel: finding or loading scales, and writing codes.
#pragma once

#include "device/quantize.cuh"
#include "device/rowwise/tile.cuh"

namespace quantern {

template <class Shape>
class TileQuantizer {
 public:
  __device__ TileQuantizer(const RowParams& params, const Place& place, bool has_row)
      : problem_(params.problem),
        grid_(problem_.grid),
        codes_(Shape::tensors(params).codes, place),
        scales_(scales_of(params, place)),
        writes_scales_(has_row &&
                       threadIdx.x % (scaling() == Scaling::kGroup ? kOctet : kMaxTeam) == 0) {
    if (scaling() != Scaling::kToken) return;
    const SharedAddress extents = team_shared(params.plan, offsetof(TeamScratch, extents));
    own_extent_ = pinned<SharedAddress>(extents + threadIdx.x / kWarpSize * sizeof(Extent));
    other_extent_ = pinned<SharedAddress>(extents + min(lane_index(), blockDim.x / kWarpSize - 1) *
                                                        sizeof(Extent));
  }

  /// Starts the load of a cap or a static scale, which then travels with those of the row.
  __device__ void load_given() {
    if (capped()) given_ = __ldca(problem_.scale_ub);
    if (!kAny && scaling() == Scaling::kStatic) given_ = scales_.scale(0);
  }

  /// In the general variant, every tile of a token comes here before the first is written.
  __device__ void survey(const Tile<Shape>& tile) {
    with_format([&](auto format) {
      const Extent extent = extent_of<format, Shape::kVectors>(tile.vectors);
      surveyed_ = {max(surveyed_.above, extent.above), max(surveyed_.below, extent.below)};
    });
  }

  __device__ void write(const Tile<Shape>& tile, const Place& place) {
    if (scaling() == Scaling::kStatic && (kAny || !can_encode(given_, 0))) {
      return write_under_any_scales(tile, place);
    }
    with_format([&](auto format) {
      Coding codings[Shape::kVectors];
      if (scaling() == Scaling::kGroup) {
        code_groups<format>(tile, place, codings);
      } else {
        if (place.step() == 0) row_coding_ = code_row<format>(tile);
#pragma unroll
        for (Coding& coding : codings) coding = row_coding_;
      }
      const auto write_all = [&](bool clamps) {
#pragma unroll
        for (int v = 0; v < Shape::kVectors; ++v) {
          codes_.store(place, v, encode<format>(tile.vectors[v], codings[v], clamps));
        }
      };
      kAny || scaling() == Scaling::kStatic || capped() ? write_all(true) : write_all(false);
    });
  }

 private:
  static constexpr bool kAny = Shape::kAnyOutput;

  /// Unless kAny, the groups count from the thread's first, whose address is then ready.
  __device__ static ScaleRow scales_of(const RowParams& params, const Place& place) {
    const ScaleGrid& grid = params.problem.grid;
    if (kAny) return {grid, grid.by_group_rows.divide(place.index().row)};
    const RowPlan& plan = params.plan;
    const unsigned group =
        Shape::kScaling == Scaling::kGroup ? (place.origin() + plan.lead) / unsigned{kBlock} : 0;
    float* scales =
        pinned(row_start<float>(plan.scales, place.index()) + group * plan.scale_stride);
    __builtin_assume(__isGlobal(scales));
    return {grid, scales, plan.scale_stride};
  }

  __device__ Scaling scaling() const { return Shape::scaling(problem_); }
  __device__ bool capped() const {
    return (kAny || scaling() == Scaling::kToken) && problem_.scale_ub != nullptr;
  }

  /// Calls `use` with the format as a constant.
  template <class Use>
  __device__ void with_format(Use use) const {
    using enum CodeFormat;
    const CodeFormat format = Shape::format(problem_);
    if (format == kFp8) use(std::integral_constant<CodeFormat, kFp8>{});
    if (format == kInt8) use(std::integral_constant<CodeFormat, kInt8>{});
    if (format == kInt8WithZeroPoint) use(std::integral_constant<CodeFormat, kInt8WithZeroPoint>{});
  }

  template <CodeFormat kFormat>
  __device__ Coding code_row(const Tile<Shape>& tile) const {
    if (scaling() == Scaling::kStatic) return {Division(given_)};
    Extent extent = Shape::kGeneral ? surveyed_ : extent_of<kFormat, Shape::kVectors>(tile.vectors);
    const auto over_warp = [](uint32_t side) { return __reduce_max_sync(~0U, side); };
    if (blockDim.x < kWarpSize) {
      extent =
          reduced<kFormat>(extent, [](uint32_t side) { return max_over_lanes(side, blockDim.x); });
    } else if (blockDim.x == kWarpSize) {
      extent = reduced<kFormat>(extent, over_warp);
    } else {
      extent = reduced<kFormat>(extent, over_warp);
      if (lane_index() == 0) *shared_at<Extent>(own_extent_) = extent;
      __syncthreads();
      extent = reduced<kFormat>(*shared_at<Extent>(other_extent_), over_warp);
    }
    const Coding coding = coding_of(extent, kFormat, problem_.power_of_two, given_);
    if (writes_scales_) scales_.store(0, coding, kFormat);
    return coding;
  }

  template <CodeFormat kFormat>
  __device__ void code_groups(const Tile<Shape>& tile, const Place& place,
                              Coding (&codings)[Shape::kVectors]) const {
    const auto code = [&]<int kGroupVectors>() {
#pragma unroll
      for (int v = 0; v < Shape::kVectors; v += kGroupVectors) {
        const Extent extent =
            reduced<kFormat>(extent_of<kFormat, kGroupVectors>(tile.vectors + v),
                             [](uint32_t side) { return max_over_lanes(side, kOctet); });
        codings[v] = codings[v + kGroupVectors - 1] =
            coding_of(extent, kFormat, problem_.power_of_two, given_);
      }
#pragma unroll
      for (int v = 0; v < Shape::kVectors; v += kGroupVectors) {
        if (writes_scales_ && place.column(v) < place.end()) {
          const unsigned column = kAny ? place.column(v) + grid_.offset : place.from_origin(v);
          scales_.store(column / (kGroupVectors * kOctet * kVector), codings[v], kFormat);
        }
      }
    };
    !kAny || grid_.group_columns == kBlock ? code.template operator()<2>()
                                           : code.template operator()<1>();
  }

  /// Static scales, which may change along the row or lie outside the range of `encode`.
  __device__ void write_under_any_scales(const Tile<Shape>& tile, const Place& place) const {
    Tile<Shape> rest = tile;
    // Shifting the vectors along keeps this loop short and its values in registers.
#pragma unroll 1
    for (int v = 0; v < Shape::kVectors; ++v) {
      if (place.holds(v)) codes_.store(place, v, encode_at(rest.vectors[0], place.column(v)));
#pragma unroll
      for (int i = 1; i < Shape::kVectors; ++i) rest.vectors[i - 1] = rest.vectors[i];
    }
  }

  __device__ Codes encode_at(const Vector<typename Shape::T>& vector, int column) const {
    const bool fp8 = Shape::format(problem_) == CodeFormat::kFp8;
    return encode_given(vector, fp8, kAny && grid_.follows_vectors(), [&](int i) {
      const int group = kAny ? grid_.group_of(min(column + i, problem_.width - 1)) : 0;
      return std::pair(scales_.scale(group), scales_.zero_point(group));
    });
  }

  const RowProblem& problem_;
  const ScaleGrid& grid_;
  TileAccess<Shape, uint8_t> codes_;
  ScaleRow scales_;
  bool writes_scales_;
  /// Where this warp leaves its part of a token's extent, and where this lane finds a warp's.
  SharedAddress own_extent_ = 0;
  SharedAddress other_extent_ = 0;
  float given_ = kNoCap;  ///< A cap, or a static scale.
  Extent surveyed_;
  Coding row_coding_;
};

}  // namespace quantern
