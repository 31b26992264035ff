#include "device/mla/narrow.cuh"
#include "mla/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

template <class T, bool kFp8>
Status launch_with(const DecodeParams& params, Device device, CUstream_st* stream) {
  const LaunchShape shape{params.plan.ctas(), kNarrowThreads, 1,
                          NarrowKernel<T, kFp8>::kSharedBytes};
  return launch_kernel<mla_narrow<T, kFp8>>(params, shape, device, stream);
}

}  // namespace

Status launch_narrow_mla(const MlaCall& call, Device device, CUstream_st* stream) {
  DecodeParams params{call};
  QUANTERN_TRY(params.describe_cache());
  return with_16bit_element(call.problem.dtype, [&]<class T>() {
    return (call.problem.cache.fp8() ? launch_with<T, true> : launch_with<T, false>)(params, device,
                                                                                     stream);
  });
}

}  // namespace quantern
