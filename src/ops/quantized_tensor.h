// The checks that quantizing and dequantizing share.
#pragma once

#include "quantern/quantize.h"
#include "rowwise/scale_grid.h"
#include "runtime/checks.h"

namespace quantern {

/// Checks `tensor` against values with the rows of `like` and `width` columns, and finds its grid.
Status check_quantized(const QuantizedTensor& tensor, const TensorView& like, int64_t width,
                       ScaleGrid& grid);

}  // namespace quantern
