// Sorts the pairs, where they are too many for each CTA of a GEMM to do so.

#include "device/cluster.cuh"
#include "device/moe/sort.cuh"
#include "device/overlap.cuh"
#include "moe/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

constexpr int kSortThreads = 1024;

struct SortParams {
  Overlap overlap;
  int tile_tokens;
  int slice;
  TileTable table;
  Routing routing;
};

/// One cluster, whose CTAs each count and then place a slice of the pairs.
__global__ void __launch_bounds__(kSortThreads)
    sort_pairs(const __grid_constant__ SortParams params) {
  const Routing& routing = params.routing;
  const PairSort<kSortThreads> sort(0, routing.experts);
  const int first = blockIdx.x * params.slice + threadIdx.x;
  const int end = min((blockIdx.x + 1) * params.slice, routing.pairs);
  await_inputs();
  release_successor(params.overlap);
#pragma unroll 1
  for (int pair = first; pair < end; pair += kSortThreads) sort.count(routing.expert(pair));
  sync_cluster();
  sort.cut(params.tile_tokens, params.table, gridDim.x);
  arrive_in_cluster();  // No CTA leaves while another reads its counts.
#pragma unroll 1
  for (int pair = first; pair < end; pair += kSortThreads) {
    const int expert = routing.expert(pair);
    if (expert != kNoExpert) params.table.order[sort.next_place(expert)] = pair;
  }
  await_cluster();
}

}  // namespace

Status launch_sort(const Routing& routing, int tile_tokens, const TileTable& table, Device device,
                   const Launch& launch) {
  const int ctas =
      std::min(ceil_div(routing.pairs, kSortThreads), device_facts(device).largest_cluster());
  const int slice = ceil_div(routing.pairs, ctas);
  const LaunchShape shape{ctas, kSortThreads, ctas, sort_counter_bytes(routing.experts)};
  return launch_kernel<sort_pairs>(SortParams{launch.overlap, tile_tokens, slice, table, routing},
                                   shape, device, launch.stream);
}

}  // namespace quantern
