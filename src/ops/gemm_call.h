// The checks that all GEMM calls share.
#pragma once

#include "gemm/problem.h"
#include "quantern/gemm.h"
#include "runtime/checks.h"

namespace quantern {

/// Checks the shapes that a weight [channels, width] implies for the input, the bias and the
/// output.
Status check_product(const Argument& input, int channels, int width,
                     const std::optional<TensorView>& bias, const TensorView& out,
                     GemmOutput& result);

Status check_workspace(const Workspace& workspace, int64_t needed_bytes, Arguments inputs,
                       const TensorView& out);

}  // namespace quantern
