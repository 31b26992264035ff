#include "device/gemm/scaled/prefill.cuh"
#include "gemm/backends.h"

namespace quantern {
namespace {

template <class Code>
struct Kernels {
  template <int kVariant>
  using Operands = ScaledPrefill<Code, kVariant>;
};

}  // namespace

Status launch_gemm(const ScaledProblem& problem, const PrefillTiling& tiling, Device device,
                   const Launch& launch) {
  return with_code(problem.weights.dtype, [&]<class Code>() {
    return launch_direct_prefill<Kernels<Code>::template Operands>(problem, tiling, device, launch);
  });
}

}  // namespace quantern
