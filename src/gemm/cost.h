// Estimated microseconds for a tiling, to rank it against others. The terms follow what bounds each
// kernel (docs/design.md); their factors are fitted to H100 timings of 17 to 36 layer sizes.
#pragma once

#include "gemm/plan.h"

namespace quantern {

/// Whether a weight-only CTA gains from sharing its SM with that of the kernel before it, which it
/// does if half an SM holds most of its operands.
bool preloads_beside_predecessor(const DecodeTiling& tiling, const GemmShape& shape,
                                 const DeviceFacts& device);

/// A direct kind that follows a quantizer pays for that too, inside the kernel or before it.
double estimate_microseconds(const DecodeTiling& tiling, const GemmShape& shape,
                             const DeviceFacts& device);
double estimate_microseconds(const PrefillTiling& tiling, const GemmShape& shape,
                             const DeviceFacts& device);
double estimate_microseconds(const PackedPrefillTiling& tiling, const GemmShape& shape,
                             const DeviceFacts& device);

/// Those above assume that a linear has to find its tokens' scales.
double estimate_with_static_scale(const DecodeTiling& tiling, const GemmShape& shape,
                                  const DeviceFacts& device);

}  // namespace quantern
