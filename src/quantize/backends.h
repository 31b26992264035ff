// What the checked quantizer calls hand to a backend.
#pragma once

#include "quantern/launch.h"
#include "quantern/status.h"
#include "runtime/device.h"
#include "runtime/rows.h"

namespace quantern {

/// Each `group_rows` x `group_columns` group of `input` gets one scale.
struct QuantizeProblem {
  Rows input;
  Rows codes;
  Rows scales;
  int group_rows = 1;
  int group_columns = kBlock;
  int column_offset = 0;
  bool power_of_two = false;
};

void quantize_on_cpu(const QuantizeProblem& problem);
Status quantize_on_gpu(const QuantizeProblem& problem, Device device, const Launch& launch);

inline Status quantize(const QuantizeProblem& problem, Device device, const Launch& launch) {
  if (problem.scales.count == 0 || problem.scales.width == 0) return {};
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda()) return quantize_on_gpu(problem, device, launch);
  }
  quantize_on_cpu(problem);
  return {};
}

}  // namespace quantern
