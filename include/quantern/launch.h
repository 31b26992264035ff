#pragma once

struct CUstream_st;

namespace quantern {

/// How far a call may overlap its neighbours on the stream. The default is safe beside any kernel.
struct Overlap {
  /// A promise that no kernel which may still be running writes the weights, of a GEMM or a norm,
  /// or their scales. They then load while the previous kernel finishes.
  bool early_weights = false;
  /// A promise that the next kernel on the stream is Quantern's, so that it waits for this one. It
  /// then starts while this one runs.
  bool early_successor = false;

  /// The overlap of step `index` when this call is a run of `count` steps, none of which writes
  /// weights. The run keeps its outer promises, and everything inside it overlaps: the first step
  /// releases the second only once all earlier work is known to be harmless.
  [[nodiscard]] constexpr Overlap step(int index, int count) const {
    return {.early_weights = early_weights || index > 0,
            .early_successor = early_successor || index + 1 < count};
  }

  friend constexpr bool operator==(Overlap, Overlap) = default;
};

/// Where a call on CUDA tensors is queued. The CPU backend ignores it and returns when done.
struct Launch {
  CUstream_st* stream = nullptr;
  Overlap overlap;
};

}  // namespace quantern
