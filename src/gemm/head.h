// How a prefill plan leaves the channels of a partial wave to a launch of their own. See head_of.
#pragma once

#include "gemm/planning.h"

namespace quantern {

inline PlanRequest first_channels(PlanRequest request, int channels) {
  request.shape.channels = channels;
  request.shape.follows_quantizer = request.may_quantize = request.may_have_head = false;
  request.overlap = request.overlap.step(0, 2);
  return request;
}

/// Offers `tiling` for as many channels as fill whole waves, and a head for the rest.
template <class Tiling>
void offer_with_head(Tiling tiling, const PlanRequest& request, const DeviceFacts& device,
                     Choice& choice) {
  // Idle SMs leave their power to the others, so a last wave costs less than the model says.
  constexpr double kHandicap = 1.03;
  constexpr double kBoundaryMicroseconds = 2;
  GemmShape rest = request.shape;
  // With few tokens, time is the weights' bytes, which a partial wave streams as fast.
  if (!request.may_have_head || rest.tokens < kFewTokens || rest.n_offset != 0) return;
  const int64_t rows = ceil_div(rest.tokens, tiling.tile().tokens);
  const int64_t full_waves =
      rows * ceil_div(rest.channels, tiling.tile().channels) / device.sm_count;
  const int64_t filling = full_waves * device.sm_count / rows * tiling.tile().channels;
  if (filling >= rest.channels) return;
  const int head = round_up(rest.channels - static_cast<int>(filling), kBlock);
  if (head >= rest.channels) return;
  rest.channels -= head;

  const double behind = kBoundaryMicroseconds + estimate_microseconds(tiling, rest, device);
  if (kHandicap * behind >= choice.microseconds()) return;
  tiling.first_channel = head;
  choice.offer(tiling,
               kHandicap * (choose(first_channels(request, head), device).microseconds() + behind));
}

}  // namespace quantern
