// Sums each token's weighted pairs. The last CTAs of the down GEMM could do that, but the fence and
// the counter that they would need take longer than the start of this kernel.
#include "device/overlap.cuh"
#include "device/vector.cuh"
#include "moe/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

constexpr int kThreads = 256;
constexpr int kSlotsAtOnce = 8;

struct CombineParams {
  Overlap overlap;
  Routing routing;
  Combination combination;
};

/// Some slots of a token, of which each lane looks up one for all of its warp.
struct Slots {
  uint32_t routed;  ///< A bit for each.
  float own_weight = 0;

  __device__ Slots(const CombineParams& params, int token, int first) {
    const int slot = first + lane_index() % kSlotsAtOnce;
    const int slots = params.routing.slots;
    float weight[1];
    load_strided_floats(weight, params.combination.weights, token, slot, 1, 1);
    const bool has_expert =
        slot < slots && params.routing.expert(token * slots + slot) != kNoExpert;
    routed = __ballot_sync(~0U, has_expert);
    if (has_expert) own_weight = weight[0];
  }
};

/// A thread has one vector, and a warp one token. The grid is (CTAs of tokens, CTAs along a row).
template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    combine_pairs(const __grid_constant__ CombineParams params) {
  const Combination& combination = params.combination;
  const int token = blockIdx.x * blockDim.y + threadIdx.y;
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * kVector;
  await_weights(params.overlap);
  if (token >= combination.tokens) return await_inputs();
  const bool writes = column < combination.channels;
  const uint16_t* source =
      &combination.pair_values(int64_t{token} * params.routing.slots, writes ? column : 0);
  Floats sums{};
#pragma unroll 1
  for (int first = 0; first < params.routing.slots; first += kSlotsAtOnce) {
    const Slots slots(params, token, first);
    await_inputs();
    // Any sooner, and the next GEMM would put two CTAs on the SMs that are free first.
    release_successor(params.overlap);
    uint4 values[kSlotsAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i, source += combination.pair_values.row_stride) {
      if ((slots.routed >> i & 1) != 0) values[i] = __ldcg(reinterpret_cast<const uint4*>(source));
    }
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i) {
      const float weight = __shfl_sync(~0U, slots.own_weight, i);
      const Floats terms = widen(reinterpret_bits<Vector<T>>(values[i]));
#pragma unroll
      for (int j = 0; j < kVector; ++j) sums.at[j] = fmaf(weight, terms.at[j], sums.at[j]);
    }
  }
  if (!writes) return;
  __stwb(reinterpret_cast<uint4*>(&combination.out(token, column)),
         reinterpret_bits<uint4>(make_vector<T>([&](int i) { return sums.at[i]; })));
}

}  // namespace

Status launch_combine(const Routing& routing, const Combination& combination, Device device,
                      const Launch& launch) {
  const int vectors = combination.channels / kVector;
  // Few tokens get a CTA for each warp, since one SM would take longer to load all their pairs.
  const bool spreads = combination.tokens <= kFewTokens;
  const int across = spreads ? kWarpSize : std::clamp<int>(vectors & -vectors, kWarpSize, kThreads);
  const int down =
      spreads ? std::min(ceil_div(combination.tokens, 8), kThreads / across) : kThreads / across;
  const LaunchShape shape{
      .grid = dim3(ceil_div(combination.tokens, down), ceil_div(vectors, across)),
      .threads = dim3(across, down),
      .shares_sm = spreads};
  const CombineParams params{launch.overlap, routing, combination};
  return with_16bit_element(combination.dtype, [&]<class T>() {
    return launch_kernel<combine_pairs<T>>(params, shape, device, launch.stream);
  });
}

}  // namespace quantern
