// The prologues in which a column needs no other: none at all, and the gated activations.
#pragma once

#include "device/gated.cuh"
#include "device/rowwise/tile.cuh"

namespace quantern {

template <class Shape>
class NoPrologue {
 public:
  static constexpr bool kSurveysRow = false;

  __device__ NoPrologue(const RowParams& params, const Place& place)
      : input_(Shape::tensors(params).input, place) {}

  __device__ void prefetch(const Place& place, int rows_ahead) const {
    input_.prefetch(place, rows_ahead);
  }
  __device__ void load_weights(const Place&) {}
  __device__ void load(const Place& place) { tile_ = input_.load(place); }
  __device__ Tile<Shape> apply(const Place&) const { return tile_; }

 protected:
  TileAccess<Shape> input_;
  Tile<Shape> tile_;
};

template <class Shape>
class GatePrologue : public NoPrologue<Shape> {
 public:
  __device__ GatePrologue(const RowParams& params, const Place& place)
      : NoPrologue<Shape>(params, place),
        up_(Shape::tensors(params).second, place),
        activation_(params.problem.activation) {}

  __device__ void prefetch(const Place& place, int rows_ahead) const {
    NoPrologue<Shape>::prefetch(place, rows_ahead);
    up_.prefetch(place, rows_ahead);
  }

  __device__ void load(const Place& place) {
    NoPrologue<Shape>::load(place);
    up_tile_ = up_.load(place);
  }

  __device__ Tile<Shape> apply(const Place&) const {
    Tile<Shape> tile = this->tile_;
    with_activation(activation_, [&](auto activate) {
#pragma unroll
      for (int v = 0; v < Shape::kVectors; ++v) {
        tile.vectors[v] = gated(tile.vectors[v], up_tile_.vectors[v], activate);
      }
    });
    return tile;
  }

 private:
  TileAccess<Shape> up_;
  Activation activation_;
  Tile<Shape> up_tile_;
};

}  // namespace quantern
