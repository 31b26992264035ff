#include "device/gemm/scaled/decode.cuh"
#include "gemm/backends.h"

namespace quantern {
namespace {

template <class Code>
struct Kernels {
  template <int kColumns, bool kQuantizes>
  using Operands = ScaledOperands<Code, kColumns, kQuantizes && sizeof(Code) == 1>;
};

}  // namespace

Status launch_gemm(const ScaledProblem& problem, const DecodeTiling& tiling, Device device,
                   const Launch& launch) {
  return with_code(problem.weights.dtype, [&]<class Code>() {
    return launch_direct_decode<Kernels<Code>::template Operands>(problem, tiling, device, launch);
  });
}

}  // namespace quantern
