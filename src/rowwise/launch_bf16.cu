#include "rowwise/launch.cuh"

namespace quantern {

template Status launch_row_kernel<DType::kBFloat16>(const RowProblem&, const RowPlan&, Device,
                                                    const Launch&);

}  // namespace quantern
