#include "device/moe/prefill.cuh"
#include "moe/backends.h"

namespace quantern {

Status launch_expert_prefill(const ExpertGemm& gemm, Device device, const Launch& launch) {
  constexpr int kHalf = kExpertTile.channels / 2;
  const int ctas = device_facts(device).sm_count;
  ExpertPrefillParams params{launch.overlap, ItemSchedule(gemm.weights, kHalf, ctas), gemm};
  QUANTERN_TRY(params.source.encode(gemm.weights, kHalf));
  const LaunchShape shape{dim3(1, ctas), kPrefillThreads, 1, kExpertLayout.bytes};
  return with_16bit_element(gemm.dtype, [&]<class T>() {
    return gemm.weights.gated()
               ? launch_kernel<expert_prefill<T, true>>(params, shape, device, launch.stream)
               : launch_kernel<expert_prefill<T, false>>(params, shape, device, launch.stream);
  });
}

}  // namespace quantern
