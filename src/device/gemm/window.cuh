#pragma once

#include "device/gemm/ring.cuh"

namespace quantern {

/// Limits the stages that a loader has in flight. More than cover DRAM's latency would only
/// lengthen the queues, for every other load too.
class LoadWindow {
 public:
  /// `stages` is at most the ring's.
  __device__ LoadWindow(const Ring& ring, int stages) : oldest_(ring), room_(stages) {}

  /// Before each stage's loads.
  __device__ void wait_for_room() {
    if (room_ > 0) {
      --room_;
    } else {
      oldest_.wait_full();
      oldest_.advance();
    }
  }

 private:
  Ring oldest_;
  int room_;
};

}  // namespace quantern
