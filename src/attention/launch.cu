#include "attention/backends.h"
#include "device/attention/kernel.cuh"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

/// The most that leave each CTA an SM. A sequence's order of summation depends on this alone.
int splits_for(int64_t clusters, bool batch_invariant, const DeviceFacts& facts) {
  int splits = facts.largest_cluster();
  while (!batch_invariant && splits > 1 && clusters * splits > facts.sm_count) splits /= 2;
  return splits;
}

template <class T, int kWidth>
Status launch_with(const AttentionProblem& problem, Device device, const GemmOptions& options) {
  const int parts = ceil_div(problem.group, kTileHeads);
  const int splits = splits_for(int64_t{problem.sequences} * problem.cache_heads * parts,
                                options.batch_invariant, device_facts(device));
  const LaunchShape shape{dim3(problem.sequences * splits, problem.cache_heads, parts),
                          kAttentionWarps * kWarpSize, splits, sizeof(AttentionMemory<kWidth>)};
  return launch_kernel<attention_step<T, kWidth>>(
      AttentionParams{options.launch.overlap, splits, problem}, shape, device,
      options.launch.stream);
}

}  // namespace

Status launch_attention(const AttentionProblem& problem, Device device,
                        const GemmOptions& options) {
  return with_16bit_element(problem.dtype, [&]<class T>() {
    return with_head_width(problem.width, [&]<int kWidth>() {
      return launch_with<T, kWidth>(problem, device, options);
    });
  });
}

}  // namespace quantern
