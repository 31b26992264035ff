#pragma once

#include "gemm/backends.h"

namespace quantern {

/// The tokens of a kernel, where an earlier one leaves them in the workspace.
class TokenCopy {
 public:
  /// On a GPU, rows start with cache lines. TMA takes twice as long over one that straddles two.
  TokenCopy(const Rows& tokens, DType dtype, Device device)
      : tokens_(tokens),
        dtype_(dtype),
        pitch_(round_up(tokens.width * size_in_bytes(dtype), device.is_cuda() ? kBlock : kChunk)) {}
  TokenCopy(const Rows& tokens, Device device) : TokenCopy(tokens, tokens.dtype, device) {}

  [[nodiscard]] int pitch() const { return pitch_; }
  [[nodiscard]] int64_t bytes() const { return int64_t{tokens_.count} * pitch_; }

  [[nodiscard]] Rows rows_at(void* memory) const {
    TensorView view = contiguous_view(memory, dtype_, {tokens_.count, tokens_.width});
    view.strides[0] = pitch_ / size_in_bytes(dtype_);
    return rows_of(view);
  }

 private:
  Rows tokens_;
  DType dtype_;
  int pitch_;
};

/// Moves a GPU's rows to their TokenCopy at `memory`, as they are or with their columns in `order`.
inline Status realign(Rows& rows, void* memory, Device device, const Launch& launch,
                      const int32_t* order = nullptr) {
  const TokenCopy copy(rows, device);
  if constexpr (kBuiltWithCuda)
    QUANTERN_TRY(launch_gather_rows(rows, order, memory, copy.pitch(), device, launch));
  rows = copy.rows_at(memory);
  return {};
}

}  // namespace quantern
