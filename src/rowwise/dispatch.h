// Runs checked row problems on their device.
#pragma once

#include "quantern/launch.h"
#include "quantern/status.h"
#include "rowwise/problem.h"

namespace quantern {

Status dispatch(const RowProblem& problem, Device device, const Launch& launch);
Status dispatch(const DequantizeProblem& problem, Device device, const Launch& launch);

}  // namespace quantern
