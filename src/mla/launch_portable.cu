#include "device/mla/portable/narrow.cuh"
#include "device/mla/portable/wide.cuh"
#include "mla/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

constexpr int kThreads = kPortableMlaWarps * kWarpSize;

template <class Kernel>
__global__ void __launch_bounds__(kThreads)
    mla_portable(const __grid_constant__ DecodeParams params) {
  await_inputs();
  release_successor(params.overlap);
#pragma unroll 1
  for (Pieces<Kernel::kTile> pieces(params); pieces.next();) Kernel::attend(params, pieces);
}

template <class Kernel>
Status launch_with(const MlaCall& call, Device device, CUstream_st* stream) {
  const LaunchShape shape{call.plan.ctas(), kThreads, 1, Kernel::Stages::kSharedBytes};
  return launch_kernel<mla_portable<Kernel>>(DecodeParams{call}, shape, device, stream);
}

template <class T, bool kFp8>
Status launch_tile(const MlaCall& call, Device device, CUstream_st* stream) {
  const int rows = call.plan.tile.rows;
  const auto launch = rows == 64   ? launch_with<PortableWideMla<T, kFp8, 64>>
                      : rows == 32 ? launch_with<PortableWideMla<T, kFp8, 32>>
                                   : launch_with<PortableNarrowMla<T, kFp8>>;
  return launch(call, device, stream);
}

}  // namespace

Status launch_portable_mla(const MlaCall& call, Device device, CUstream_st* stream) {
  return with_16bit_element(call.problem.dtype, [&]<class T>() {
    return (call.problem.cache.fp8() ? launch_tile<T, true> : launch_tile<T, false>)(call, device,
                                                                                     stream);
  });
}

}  // namespace quantern
