// The two warpgroups that sum the weighted latents, each for half of the columns.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "device/gemm/mma.cuh"
#include "device/gemm/persistent.cuh"
#include "device/mla/wide/stage.cuh"

namespace quantern {

template <class T, class Loader>
class ValueWarp {
 public:
  __device__ ValueWarp(const DecodeParams& params, int warp) : params_(params), warp_(warp) {}

  __device__ void run() {
#pragma unroll 1
    for (ring_.wait_scored(); ring_.control().rows.count > 0; ring_.wait_scored()) {
      Totals totals;
      bool restarts = true;
#pragma unroll 1
      do {
        release();
        ring_.wait_scored();
        add_tile(totals, std::exchange(restarts, false));
      } while (!ring_.control().is_last);
      write(totals);
      cutlass::arch::fence_view_async_shared();  // TMA overwrites the staging next.
      release();
    }
  }

 private:
  static constexpr int kColumns = kLatentWidth / 2;
  static constexpr int kParts = kColumns / kPartWidth;
  /// ptxas wants each instruction to fit the 128 registers that the kernel is launched with.
  static constexpr int kRounds = 2;
  static constexpr int kRoundColumns = kColumns / kRounds;
  using Totals = Fragment<kRoundColumns>[kRounds];

  __device__ int first_part() const { return warp_ / 4 * kParts; }

  __device__ void release() {
    __syncwarp();
    PairRelease(params_.paired)(ring_.empty_barrier());
    ring_.advance();
  }

  /// The compiler moves no arithmetic on the totals across this.
  __device__ static void settle(Totals& totals) {
    for (auto& round : totals) {
      for (float& value : round.values) cute::warpgroup_fence_operand(value);
    }
  }

  __device__ static void multiply_rows(Totals& totals, const float (&factors)[2]) {
#pragma unroll
    for (auto& round : totals) round.scale_rows({factors[0], factors[1]});
  }

  __device__ void add_tile(Totals& totals, bool restarts) const {
    const float factors[] = {ring_.control().factors[fragment_row(0)],
                             ring_.control().factors[fragment_row(1)]};
    if (__any_sync(~0U, factors[0] != 1 || factors[1] != 1)) multiply_rows(totals, factors);
    const auto weights = SharedOperand::planar(ring_.part(0, kWeightsPart), kWideOctetBytes);
    const auto latents = SharedOperand::transposed(ring_.part(0, first_part()),
                                                   WideOctet::kPartBytes, kWideOctetBytes);
    settle(totals);
    ring_.wait_granted();
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kWideOctets / 2; ++step) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const SharedOperands operands{
            weights, latents.advanced(round * kParts / kRounds * WideOctet::kPartBytes)};
        issue_mma<MmaValue<typename Loader::Value>, cute::GMMA::Major::MN>(
            totals[round], operands, step, restarts && step == 0);
      }
    }
    cute::warpgroup_commit_batch();
    for (auto& round : totals) finish_block(round);
  }

  /// The last tile's place serves for staging, once the whole warpgroup has read it.
  __device__ void write(Totals& totals) const {
    cutlass::arch::NamedBarrier::sync(kWarpgroupSize, 1 + warp_ / 4);
    const StageControl& control = ring_.control();
    if (warp_ % 4 * kWarpRows >= control.rows.count) return;

    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factors[half] =
          PieceOutput<T>(params_, control.rows)
              .template end_row<kColumns / 4, kParts>(
                  fragment_row(half), control.ends[fragment_row(half)], first_part(), [&](int i) {
                    return totals[i % kRounds].at(i / kRounds / 2, half, i / kRounds % 2);
                  });
    }
    multiply_rows(totals, factors);
    settle(totals);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const PieceOutput<T> output(params_, ring_.control().rows);
      stage(totals[round], output.dtype());
      __syncwarp();
      send(output, first_part() * kPartWidth + round * kRoundColumns);
      __syncwarp();
    }
  }

  __device__ SharedAddress staged(int row, int vector) const {
    static_assert(kWarpRows * kRoundColumns * sizeof(T) <= kParts * WideOctet::kPartBytes);
    return ring_.part(warp_ % 4, first_part()) + row * 2 * kRoundColumns +
           (vector ^ row % kOctet) * kChunk;
  }

  __device__ void stage(const Fragment<kRoundColumns>& totals, DType dtype) const {
    const SharedAddress target = pinned(staged(lane_index() % kWarpRows, lane_index() / kWarpRows));
#pragma unroll
    for (int step = 0; step < kRoundColumns / 16; ++step) {
      const float* const values = totals.values + step * kVector;
      const auto pair = [&](int i) { return narrow_pair(values[2 * i], values[2 * i + 1], dtype); };
      cute::SM90_U32x4_STSM_N::copy(pair(0), pair(1), pair(2), pair(3),
                                    *shared_at<cute::uint128_t>(target ^ 2 * step * kChunk));
    }
  }

  __device__ void send(const PieceOutput<T>& output, int first_column) const {
    constexpr int kLanes = kRoundColumns / kVector;
    constexpr int kRowsAtOnce = kWarpSize / kLanes;
    // Pinned, or these addresses would be kept in registers throughout.
    const unsigned lane = pinned(lane_index());
    const SharedAddress start = pinned(staged(lane / kLanes, lane % kLanes));
    output.template store<kWarpRows / kRowsAtOnce, kRowsAtOnce>(
        warp_ % 4 * kWarpRows + lane / kLanes, first_column + lane % kLanes * kVector, [&](int i) {
          return (start ^ i * kRowsAtOnce % kOctet * kChunk) + i * kRowsAtOnce * 2 * kRoundColumns;
        });
  }

  const DecodeParams& params_;
  int warp_;
  typename Loader::Stages ring_;
};

}  // namespace quantern
