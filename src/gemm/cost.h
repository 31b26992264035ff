// Estimated microseconds for a tiling, to rank it against others. The terms follow what bounds each
// kernel (docs/design.md); their factors are fitted to H100 timings of 36 layer sizes.
#pragma once

#include "gemm/plan.h"

namespace quantern {

/// Both include the quantization of the tokens, inside the kernel or before it.
double estimate_microseconds(const DecodeTiling& tiling, const GemmShape& shape,
                             const DeviceFacts& device);
double estimate_microseconds(const PrefillTiling& tiling, const GemmShape& shape,
                             const DeviceFacts& device);

}  // namespace quantern
