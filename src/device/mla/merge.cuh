// Merges the pieces of split sequences, always in the same order.
//
// A CTA finds the pieces of its namesake in the kernel before, and takes an equal share of each
// sequence's units: 64 columns of a row. A team is the 8 lanes that hold one. So many teams share a
// unit's pieces that each can load its own at once.
#pragma once

#include "device/mla/output.cuh"
#include "device/overlap.cuh"

namespace quantern {

/// Values and their total weight, both in units of 2^peak.
struct alignas(16) WeightedSum {
  static constexpr int kTeamLanes = PartialScales::kColumns / kVector;

  Floats values;
  float peak;
  float weight;

  __device__ void add(float log2_weight, float own_weight, float scale, const Floats& terms) {
    const float factor = approximate_exp2(log2_weight - peak);
    weight = fmaf(factor, own_weight, weight);
    for (int i = 0; i < kVector; ++i)
      values.at[i] = fmaf(factor * scale, terms.at[i], values.at[i]);
  }

  /// No values yet, under the highest `peak` of each run of `teams` in the warp.
  __device__ static WeightedSum under(float peak, int teams) {
    return {{}, over_lanes(peak, kTeamLanes, teams * kTeamLanes, kLarger), 0};
  }

  __device__ void add_teams(int teams) {
#pragma unroll
    for (int distance = kTeamLanes; distance < kWarpSize; distance *= 2) {
      if (distance >= teams * kTeamLanes) break;
      weight += __shfl_xor_sync(~0U, weight, distance);
      for (float& value : values.at) value += __shfl_xor_sync(~0U, value, distance);
    }
  }
};

template <class T, MlaTile kTile>
class Merger {
 public:
  using OwnPieces = Pieces<kTile>;
  static constexpr int kRegisters = kTile.is_wide() ? 128 : 64;
  static constexpr int kThreads = kTile.is_wide() ? 512 : 256;
  static constexpr int kTeamLanes = WeightedSum::kTeamLanes;
  static constexpr int kTeams = kThreads / kTeamLanes;
  static constexpr int kRowUnits = PartialScales::kPerRow;
  /// A CTA's share of a sequence is a little over all its units.
  static constexpr int kLoads = kTile.rows * kRowUnits / kTeams + 1;
  static constexpr int kMostTeams = 32;  ///< Of a unit.
  static_assert(kMostTeams * kLoads >= kMaxWorkers);

  __device__ Merger(const MlaCall& call, const OwnPieces& pieces)
      : call_(call), pieces_(pieces), count_(pieces.piece().count) {}

  __device__ void run() const {
    if (count_ <= 2) return merge<kLoads / 2, 2>(0);
    if constexpr (kLoads / 4 > 1) {
      if (count_ <= 4) return merge<kLoads / 4, 4>(0);
    }
    merge<1, kLoads>(32 - __clz(unsigned(count_ - 1) / kLoads));
  }

 private:
  static constexpr int kWarpTeams = kWarpSize / kTeamLanes;

  /// A team takes kUnits at once, and kPieces of each, which it shares with 2^shift - 1 others.
  template <int kUnits, int kPieces>
  __device__ void merge(int shift) const {
    const int teams = 1 << shift;
    const int units = pieces_.rows().count * kRowUnits;
    const int step = (kTeams >> shift) * count_;
#pragma unroll 1
    for (int first = pieces_.piece().index; first < units; first += kUnits * step) {
      // There is seldom a second pass, so nothing is worth keeping in registers for one.
      const unsigned thread = pinned(threadIdx.x);
      const int pitch = pinned(call_.problem.rows * kRowUnits << shift);
      const int team = thread / kTeamLanes;
      const int member = team & (teams - 1);
      const int own_pieces = (count_ - member + teams - 1) >> shift;
      const int first_unit = first + (team >> shift) * count_;
      const int64_t origin =
          int64_t{pieces_.row_in(pieces_.piece().first_slot + member)} * kRowUnits + first_unit;
      const auto* const scale_source =
          pinned(reinterpret_cast<const float2*>(call_.partials.scales) + origin);
      const auto* const value_source =
          pinned(reinterpret_cast<const uint4*>(call_.partials.values) + origin * kTeamLanes +
                 thread % kTeamLanes);
      uint4 values[kUnits][kPieces] = {};
      float2 scales[kUnits][kPieces];
      await_inputs();
#pragma unroll
      for (int i = 0; i < kUnits * kPieces; ++i) {
        const int offset = i / kPieces * step + i % kPieces * pitch;
        const bool exists = first_unit + i / kPieces * step < units && i % kPieces < own_pieces;
        scales[i / kPieces][i % kPieces] =
            exists ? __ldcg(scale_source + offset) : float2{-INFINITY, 0};
        if (exists) values[i / kPieces][i % kPieces] = __ldcg(value_source + offset * kTeamLanes);
      }
#pragma unroll
      for (int i = 0; i < kUnits; ++i) {
        const int unit = first_unit + i * step;
        WeightedSum sum = sum_in_warp(values[i], scales[i], teams);

        if (kUnits == 1 && teams > kWarpTeams) add_warps(sum, teams / kWarpTeams);
        if (unit < units && member == 0) write(sum, unit);
      }
    }
  }

  template <int kPieces>
  __device__ static WeightedSum sum_in_warp(const uint4 (&values)[kPieces],
                                            const float2 (&scales)[kPieces], int teams) {
    float peak = -FLT_MAX;
    for (const float2 scale : scales) peak = fmaxf(peak, scale.x);
    WeightedSum sum = WeightedSum::under(peak, teams);
#pragma unroll
    for (int i = 0; i < kPieces; ++i)
      sum.add(scales[i].x, 1, scales[i].y, widen(reinterpret_bits<Vector<__half>>(values[i])));
    sum.add_teams(teams);
    return sum;
  }

  /// The first warp of each unit gets the sum of all its `warps`.
  __device__ static void add_warps(WeightedSum& sum, int warps) {
    __shared__ WeightedSum sums[kThreads / kWarpSize][kTeamLanes];
    const unsigned thread = pinned(threadIdx.x);
    const unsigned warp = thread / kWarpSize;
    const unsigned lane = thread % kWarpSize;
    if (lane < kTeamLanes) sums[warp][lane] = sum;
    __syncthreads();
    if ((warp & (warps - 1)) == 0) {
      WeightedSum terms[kMostTeams / kWarpTeams / kWarpTeams];
      int other = lane / kTeamLanes;
      for (WeightedSum& term : terms) {
        term = other < warps ? sums[warp + other][lane % kTeamLanes] : WeightedSum{{}, -FLT_MAX};
        other += kWarpTeams;
      }
      sum = WeightedSum::under(fmaxf(terms[0].peak, terms[1].peak), kWarpTeams);
      for (const WeightedSum& term : terms) sum.add(term.peak, term.weight, 1, term.values);
      sum.add_teams(kWarpTeams);
    }
    __syncthreads();
  }

  __device__ void write(const WeightedSum& sum, unsigned unit) const {
    const MlaProblem& problem = call_.problem;
    const int row = pieces_.row_in(pieces_.piece().sequence) + unit / kRowUnits;
    const int column = (unit % kRowUnits * kTeamLanes + pinned(threadIdx.x) % kTeamLanes) * kVector;
    const float normalizer = sum.weight == 0 ? 0 : approximate_reciprocal(sum.weight);
    __stwb(reinterpret_cast<uint4*>(&problem.out(row, 0) + column),
           reinterpret_bits<uint4>(
               make_vector<T>([&](int i) { return sum.values.at[i] * normalizer; })));
    if (column == 0 && problem.lse != nullptr)
      problem.lse[row] = (sum.peak + approximate_log2(sum.weight)) * std::numbers::ln2_v<float>;
  }

  const MlaCall& call_;
  const OwnPieces& pieces_;
  int count_;
};

/// The kernel before has waited for the lengths. A narrow one leaves room for this beside it.
template <class Merge>
__global__ void __maxnreg__(Merge::kRegisters) mla_merge(const __grid_constant__ MlaCall call) {
  release_successor(call.overlap);
#pragma unroll 1
  for (typename Merge::OwnPieces pieces(call); pieces.next();) {
    if (pieces.piece().count > 1) Merge(call, pieces).run();
  }
  await_inputs();
}

}  // namespace quantern
