#include "rowwise/launch.cuh"

namespace quantern {

template Status launch_row_kernel<DType::kFloat32>(const RowProblem&, const RowPlan&, Device,
                                                   const Launch&);

}  // namespace quantern
