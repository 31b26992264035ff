#include "device/mla/merge.cuh"
#include "mla/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

template <class T, bool kWide>
Status launch_with(const MlaCall& call, Device device, CUstream_st* stream) {
  return launch_kernel<mla_merge<T, kWide>>(call, {call.plan.ctas(), Merger<T, kWide>::kThreads},
                                            device, stream);
}

}  // namespace

Status launch_mla_merge(const MlaCall& call, Device device, CUstream_st* stream) {
  return with_16bit_element(call.problem.dtype, [&]<class T>() {
    return (call.plan.wide ? launch_with<T, true> : launch_with<T, false>)(call, device, stream);
  });
}

}  // namespace quantern
