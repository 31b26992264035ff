// Adds up the totals of a GEMM that was split along K, in the order of the splits.
#include "device/overlap.cuh"
#include "device/portable/channel.cuh"
#include "portable/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

constexpr int kThreads = 128;
constexpr int kLoadsAtOnce = 16;

struct SumParams {
  Overlap overlap;
  int splits;
  PortableGemm gemm;
};

/// A thread has one output. The grid is (tokens, CTAs along a row).
template <class Sum>
__global__ void __launch_bounds__(kThreads) sum_splits(const __grid_constant__ SumParams params) {
  OutputChannel<Sum> channel(params.gemm, blockIdx.y * kThreads + threadIdx.x);
  const int token = blockIdx.x;
  await_inputs();
  release_successor(params.overlap);
  if (!channel.exists()) return;
  channel.load(0);
  const TotalScales& totals = params.gemm.totals;
  const auto scales = totals.channels.present() ? totals.token(token) : TotalScales::Token{};
  Sum total = 0;
#pragma unroll 1
  for (int first = 0; first < params.splits; first += kLoadsAtOnce) {
    Sum terms[kLoadsAtOnce];
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i)
      terms[i] = __ldcg(&channel.partial(min(first + i, params.splits - 1), token));
    // In a tree. Given a chain, ptxas would wait for each load before it starts the next.
#pragma unroll
    for (int i = kLoadsAtOnce - 1; i > 0; --i)
      terms[i & (i - 1)] += first + i < params.splits ? terms[i] : 0;
    total += terms[0];
  }
  channel.write(token, scales, [&](int /*part*/) { return total; });
}

}  // namespace

Status launch_sum(const PortableGemm& gemm, int splits, Device device, const Launch& launch) {
  const LaunchShape shape{dim3(gemm.out.tokens, ceil_div(gemm.out.channels, kThreads)), kThreads};
  const auto run = gemm.tokens.dtype == DType::kInt8 ? launch_kernel<sum_splits<int32_t>, SumParams>
                                                     : launch_kernel<sum_splits<float>, SumParams>;
  return run({launch.overlap, splits, gemm}, shape, device, launch.stream);
}

}  // namespace quantern
