// What the planners of the weight formats share.
#pragma once

#include <limits>
#include <optional>

#include "gemm/cost.h"
#include "gemm/plan.h"

namespace quantern {

inline constexpr std::array kSplits{1, 2, 3, 4, 6, 8};
inline constexpr int kKilobyte = 1024;
/// The weights that cover the wait for a loader's first request.
inline constexpr int64_t kPrefetchBytes = int64_t{32} * kKilobyte;
/// The tokens that a prefill kernel keeps in L2 while the weights pass by.
inline constexpr int kBandTokens = 2048;

/// Keeps the cheapest tiling that it is offered.
class Choice {
 public:
  Choice(const GemmShape& shape, const DeviceFacts& device) : shape_(shape), device_(device) {}

  template <class Tiling>
  void offer(const Tiling& tiling) {
    offer(tiling, estimate_microseconds(tiling, shape_, device_));
  }

  void offer(const GemmPlan& plan, double microseconds) {
    if (microseconds < microseconds_) {
      microseconds_ = microseconds;
      plan_ = plan;
    }
  }

  [[nodiscard]] const std::optional<GemmPlan>& plan() const { return plan_; }
  [[nodiscard]] double microseconds() const { return microseconds_; }

 private:
  const GemmShape& shape_;
  const DeviceFacts& device_;
  double microseconds_ = std::numeric_limits<double>::infinity();
  std::optional<GemmPlan> plan_;
};

/// The shared memory of each of `ctas` CTAs on one SM. The hardware sets 1 KB aside for every CTA,
/// and up to three quantizer CTAs should fit beside ours.
int slot_bytes(const DeviceFacts& device, int ctas);

/// Gives the rings all the depth that `bytes` allow, or nothing if that is too little to run.
std::optional<DecodeTiling> with_rings(DecodeTiling tiling, int k_blocks, int bytes);

/// The choice of the request's kind of format.
Choice choose(const PlanRequest& request, const DeviceFacts& device);

// Each kind of format chooses among its tilings, and then fills in all that changes no result.
Choice choose_direct(const PlanRequest& request, const DeviceFacts& device);
Choice choose_weight_only(const PlanRequest& request, const DeviceFacts& device);
GemmPlan complete_direct(const GemmPlan& plan, const PlanRequest& request,
                         const DeviceFacts& device);
GemmPlan complete_weight_only(const GemmPlan& plan, const PlanRequest& request,
                              const DeviceFacts& device);

}  // namespace quantern
