#include "device/mla/wide/kernel.cuh"
#include "mla/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

template <class T, class Loader>
Status launch_with(const DecodeParams& params, Device device, CUstream_st* stream) {
  const int cluster = params.paired ? 2 : 1;
  const LaunchShape shape{dim3(cluster, params.plan.ctas() / cluster), kWideThreads, cluster,
                          Loader::kSharedBytes};
  return launch_kernel<mla_wide<T, Loader>>(params, shape, device, stream);
}

}  // namespace

Status launch_wide_mla(const MlaCall& call, Device device, CUstream_st* stream) {
  DecodeParams params{call};
  if (!call.problem.cache.fp8()) QUANTERN_TRY(params.describe_cache());  // Codes come by cp.async.
  params.paired = params.has_map && call.plan.groups % 2 == 0;
  return with_16bit_element(call.problem.dtype, [&]<class T>() {
    return (call.problem.cache.fp8() ? launch_with<T, Fp8Loader<T>>
                                     : launch_with<T, DirectLoader<T>>)(params, device, stream);
  });
}

}  // namespace quantern
