// The checks and steps that all GEMM calls share.
#pragma once

#include <utility>

#include "gemm/problem.h"
#include "quantern/gemm.h"
#include "runtime/checks.h"

namespace quantern {

/// Checks the shapes that a weight [channels, width] implies for the input, the bias and the
/// output. If that `may_be_wide`, it has FP32 or the dtype of the input, which the bias has too.
Status check_product(const Argument& input, int channels, int width,
                     const std::optional<TensorView>& bias, const TensorView& out,
                     GemmOutput& result, bool may_be_wide = false);

/// For an output whose rows kernels write by whole vectors.
Status check_vector_output(const TensorView& out, const TensorView& like, int64_t width,
                           std::initializer_list<DType> dtypes, Rows& rows);

Status check_workspace(const Workspace& workspace, int64_t needed_bytes, Arguments inputs,
                       const TensorView& out);

/// Hands out aligned ranges of a workspace.
class Scratch {
 public:
  static constexpr int64_t kAbsent = -1;

  int64_t take(int64_t bytes) {
    return std::exchange(bytes_, bytes_ + round_up<int64_t>(bytes, 128));
  }
  [[nodiscard]] int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

/// The launches of a call whose kernels read more than weights early. Each is told whether an
/// earlier kernel's wait has made that safe; the caller's promise about weights does not.
class KernelRun {
 public:
  explicit KernelRun(const Launch& call) : call_(call) {}

  [[nodiscard]] Launch next(bool reads_early) const { return {call_.stream, {reads_early, true}}; }
  [[nodiscard]] Launch last(bool reads_early) const {
    return {call_.stream, {reads_early, call_.overlap.early_successor}};
  }

 private:
  Launch call_;
};

// A Job is a call whose arguments have passed the checks of `prepare(call, job)`.

template <class Job, class Call>
Status size_workspace(const Call& call, int64_t& bytes) {
  Job job;
  QUANTERN_TRY(prepare(call, job));
  bytes = job.workspace_bytes();
  return {};
}

template <class Job, class Call>
Status run_call(const Call& call, const WorkspaceAllocator& allocate) {
  Job job;
  QUANTERN_TRY(prepare(call, job));
  if (is_empty(call.out)) return {};
  Workspace workspace;
  if (job.workspace_bytes() > 0) {
    if (allocate) workspace = allocate(job.workspace_bytes());
    QUANTERN_TRY(check_workspace(workspace, job.workspace_bytes(), job.inputs, call.out));
  }
  return execute(job, static_cast<uint8_t*>(workspace.data), call.options.launch);
}

}  // namespace quantern
