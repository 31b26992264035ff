#include "device/gemm/scaled/decode.cuh"
#include "gemm/backends.h"

namespace quantern {
namespace {

template <class Code>
struct Kernels {
  /// INT8 sums are exact in any order, so no plan makes them serial.
  template <int kColumns, bool kQuantizes, bool kSerial>
  using Operands =
      ScaledOperands<Code, kColumns, kQuantizes && can_quantize({kKindOf<Code>}, kColumns),
                     kSerial && kKindOf<Code> != WeightKind::kInt8>;
};

}  // namespace

Status launch_gemm(const ScaledProblem& problem, const DecodeTiling& tiling, Device device,
                   const Launch& launch) {
  return with_code(problem.weights.dtype, [&]<class Code>() {
    return launch_direct_decode<Kernels<Code>::template Operands>(problem, tiling, device, launch);
  });
}

}  // namespace quantern
