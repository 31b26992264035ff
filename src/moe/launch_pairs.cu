// The kernels before and after the expert GEMMs, where those do not do the work themselves.
#include "device/moe/combine.cuh"
#include "device/moe/sort.cuh"
#include "device/overlap.cuh"
#include "moe/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

constexpr int kSortThreads = 1024;
constexpr int kCombineThreads = 256;

struct SortParams {
  Overlap overlap;
  int tile_tokens;
  int slice;
  TileTable table;
  Routing routing;
};

/// Every CTA counts all pairs, which spares them a barrier, and then places a slice of them.
__global__ void __launch_bounds__(kSortThreads)
    sort_pairs(const __grid_constant__ SortParams params) {
  const Routing& routing = params.routing;
  const PairSort<kSortThreads> sort(0, routing.experts);
  await_inputs();
  release_successor(params.overlap);
  const int first = blockIdx.x * params.slice;
  constexpr int kAtOnce = 8;
#pragma unroll 1
  for (int pair = threadIdx.x; pair < routing.pairs; pair += kAtOnce * kSortThreads) {
    int experts[kAtOnce];
    routing.experts_of(experts, pair, kSortThreads, routing.pairs);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) sort.count(experts[i], pair + i * kSortThreads < first);
  }
  sort.cut(params.tile_tokens, params.table, blockIdx.x == 0);
  const int end = min(first + params.slice, routing.pairs);
  for (int pair = first + threadIdx.x; pair < end; pair += kSortThreads) {
    if (const int expert = routing.expert(pair); expert != kNoExpert)
      params.table.order[sort.next_place(expert)] = pair;
  }
}

struct CombineParams {
  Overlap overlap;
  Routing routing;
  Combination combination;
};

/// The grid is (CTAs of tokens, CTAs along a row).
template <class T>
__global__ void __launch_bounds__(kCombineThreads)
    combine_pairs(const __grid_constant__ CombineParams params) {
  const int token = blockIdx.x * blockDim.y + threadIdx.y;
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * kVector;
  await_inputs();
  release_successor(params.overlap);
  if (token >= params.combination.tokens || column >= params.combination.channels) return;
  combine_vector<T>(params.combination, params.routing.slots, token, column,
                    [&](auto& experts, int first, int end) {
                      params.routing.experts_of(experts, first, 1, end);
                    });
}

}  // namespace

Status launch_sort(const Routing& routing, int tile_tokens, const TileTable& table, Device device,
                   const Launch& launch) {
  constexpr int kMostCtas = 32;
  const int slice = round_up(ceil_div(routing.pairs, kMostCtas), kSortThreads);
  const LaunchShape shape{ceil_div(routing.pairs, slice), kSortThreads, 1,
                          sort_counter_bytes(routing.experts)};
  return launch_kernel<sort_pairs>(SortParams{launch.overlap, tile_tokens, slice, table, routing},
                                   shape, device, launch.stream);
}

Status launch_combine(const Routing& routing, const Combination& combination, Device device,
                      const Launch& launch) {
  const int vectors = combination.channels / kVector;
  const int across = ceil_div(vectors, ceil_div(vectors, kCombineThreads));
  const int down = kCombineThreads / across;
  const LaunchShape shape{
      .grid = dim3(ceil_div(combination.tokens, down), ceil_div(vectors, across)),
      .threads = dim3(across, down),
      .shares_sm = false};
  const CombineParams params{launch.overlap, routing, combination};
  return with_16bit_element(combination.dtype, [&]<class T>() {
    return launch_kernel<combine_pairs<T>>(params, shape, device, launch.stream);
  });
}

}  // namespace quantern
