#include "device/mla/portable.cuh"
#include "mla/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

template <class T, bool kFp8>
Status launch_with(const MlaCall& call, Device device, CUstream_st* stream) {
  const LaunchShape shape{call.plan.ctas(), kNarrowMathWarps * kWarpSize, 1,
                          PortableMla<T, kFp8>::kSharedBytes};
  return launch_kernel<mla_portable<T, kFp8>>(DecodeParams{call}, shape, device, stream);
}

}  // namespace

Status launch_portable_mla(const MlaCall& call, Device device, CUstream_st* stream) {
  return with_16bit_element(call.problem.dtype, [&]<class T>() {
    return (call.problem.cache.fp8() ? launch_with<T, true> : launch_with<T, false>)(call, device,
                                                                                     stream);
  });
}

}  // namespace quantern
