// The Hadamard prologue: FP32 butterflies from the lowest bit of the column up, as on the CPU.
//
//   bits 0-2   within a vector          bit 6       between a chunk's vectors
//   bits 3-5   shuffles in an octet     bits 7, 8   shuffles in a warp, unless more follow
//   the rest, and H_12, H_20 or H_28    up to two passes over shared memory, with kPasses
#pragma once

#include "device/rowwise/elementwise.cuh"

namespace quantern {

template <class Shape, bool kPasses>
class HadamardPrologue : public NoPrologue<Shape> {
 public:
  __device__ HadamardPrologue(const RowParams& params, const Place& place)
      : NoPrologue<Shape>(params, place), params_(params), plan_(params.plan.hadamard) {
    if constexpr (kPasses) {
      // Passes that leave the columns of each 64 alone let us order those to avoid bank conflicts.
      const bool reorders = plan_.register_bits >= kOctetBits - 1;
      shared_ = pinned(team_shared(params.plan, sizeof(TeamScratch)));
      home_ = pinned(shared_ + 4 * (threadIdx.x / kOctet * kBlock +
                                    threadIdx.x % kOctet * (reorders ? 4 : kVector)));
      second_quad_ = pinned(4 * (reorders ? kBlock / 4 : 4));
    }
  }

  __device__ Tile<Shape> apply(const Place& place) const {
    Tile<Shape> tile = this->tile_;
    Values values;
    mix_in_registers(tile, values);
    if constexpr (kPasses) {
      const int parts = Shape::kGeneral ? plan_.parts : 1;
      const int part = place.step() & (parts - 1);
      if (part == 0) {
        stage(values, 0);
#pragma unroll 1
        for (int next = 1; next < parts; ++next) {
          mix_in_registers(this->input_.load(place.after(next, params_)), values);
          stage(values, next);
        }
        mix_in_shared_memory(parts * place.tile_width());
      }
      for_each_quad(values, part,
                    [](const float4 quad, float* own) { memcpy(own, &quad, sizeof(quad)); });
    }
    const float scale = params_.problem.hadamard.scale;
#pragma unroll
    for (int v = 0; v < Shape::kVectors; ++v) {
      tile.vectors[v] = make_vector<typename Shape::T>(
          [&](int i) { return __fmul_rn(values[v / 2][v % 2 * kVector + i], scale); });
    }
    return tile;
  }

 private:
  using Values = float[Shape::kChunks][kChunk];

  __device__ static void mix_bit(Values& values, int bit) {
#pragma unroll
    for (auto& chunk : values) {
      if (bit < 3 || bit == 6) {
        butterflies(chunk, bit < 3 ? 1 << bit : kVector);
      } else {
        const int distance = 1 << (bit < 6 ? bit - 3 : bit - 4);
        const float sign = threadIdx.x & distance ? -1 : 1;
#pragma unroll
        for (float& value : chunk) value = fmaf(value, sign, __shfl_xor_sync(~0U, value, distance));
      }
    }
  }

  __device__ void mix_in_registers(const Tile<Shape>& tile, Values& values) const {
#pragma unroll
    for (int v = 0; v < Shape::kVectors; ++v) {
      memcpy(values[v / 2] + v % 2 * kVector, widen(tile.vectors[v]).at, sizeof(Floats));
    }
    const auto mix_bits = [&](int first, int end, int limit) {
#pragma unroll
      for (int bit = first; bit < end; ++bit) {
        if (bit >= limit) break;
        mix_bit(values, bit);
      }
    };
    // Without branches between them, the usual first seven overlap their shuffles and sums.
    if (plan_.register_bits < kOctetBits) return mix_bits(0, kOctetBits - 1, plan_.register_bits);
    mix_bits(0, kOctetBits, kOctetBits);
    mix_bits(kOctetBits, kSegmentBits, plan_.register_bits);
  }

  /// Visits the thread's values of one part of a block, four at a time, with their shared memory.
  template <class Visit>
  __device__ void for_each_quad(Values& values, int part, Visit visit) const {
#pragma unroll
    for (int i = 0; i < Shape::kChunks * kChunk; i += 4) {
      const int column = part * params_.plan.tile_columns + i / kChunk * kChunk * blockDim.x +
                         i / kVector % 2 * (kBlock / 2);
      visit(*shared_at<float4>(home_ + 4 * column + i / 4 % 2 * second_quad_),
            values[i / kChunk] + i % kChunk);
    }
  }

  __device__ void stage(Values& values, int part) const {
    for_each_quad(values, part,
                  [](float4& quad, const float* own) { quad = {own[0], own[1], own[2], own[3]}; });
  }

  __device__ void mix_in_shared_memory(int count) const {
    float* const values = shared_at<float>(shared_);
    __syncthreads();
    hadamard_pass<32, 16, 8>(values, count, plan_.first_order,
                             std::integral_constant<int, kBlock>{}, threadIdx.x, blockDim.x);
    __syncthreads();
    if (plan_.second_order == 1) return;
    hadamard_pass<8, 16, 12, 20, 28>(values, count, plan_.second_order, plan_.second_stride,
                                     threadIdx.x, blockDim.x);
    __syncthreads();
  }

  const RowParams& params_;
  const HadamardPlan& plan_;
  SharedAddress shared_;
  SharedAddress home_;
  int second_quad_;
};

}  // namespace quantern
