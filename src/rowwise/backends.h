// What dispatch hands to a backend. Every problem has something to write.
#pragma once

#include "quantern/launch.h"
#include "quantern/status.h"
#include "rowwise/plan.h"
#include "rowwise/problem.h"
#include "runtime/device.h"

namespace quantern {

void row_op_on_cpu(const RowProblem& problem);
/// Writes the scales of a problem whose groups are blocks, or the whole tensor.
void find_scales_on_cpu(const RowProblem& problem);
void dequantize_on_cpu(const DequantizeProblem& problem);

template <DType kInput>
Status launch_row_kernel(const RowProblem& problem, const RowPlan& plan, Device device,
                         const Launch& launch);
Status launch_find_scales(const RowProblem& problem, Device device, const Launch& launch);
/// Finds the scale and writes the codes. Requires `is_small_tensor`.
Status launch_small_tensor(const RowProblem& problem, Device device, const Launch& launch);
Status launch_dequantize(const DequantizeProblem& problem, Device device, const Launch& launch);

}  // namespace quantern
