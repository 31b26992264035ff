// torch.ops.quantern.chain: a run of ops in one call. Nothing can come between their kernels, so
// they overlap each other, and still nothing at the two ends.
//
// Tensors live in numbered slots: the inputs, then each step's results in turn. The program, which
// python/quantern/_chain.py writes, is the number of steps and then for each:
//
//   op, its arguments, the number of slots that are now free, those slots
//
// A tensor is a slot, a first column and a width, or -1 for all. An optional argument starts with 0
// or 1, and a float is its bits. The results are the steps' slots that were never freed.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <bit>
#include <span>
#include <stdexcept>
#include <tuple>
#include <type_traits>

#include "ops.h"
#include "options.h"

namespace quantern::binding {
namespace {

enum Op : int64_t {
  kRowOp,
  kBlockFp8Gemm,
  kBlockFp8Linear,
  kWeightOnlyLinear,
  kScaledGemm,
  kScaledLinear,
  kUnquantizedLinear
};

template <class T>
using Type = std::type_identity<T>;

class Chain {
 public:
  Chain(std::vector<Tensor> inputs, std::span<const int64_t> program)
      : slots_(std::make_move_iterator(inputs.begin()), std::make_move_iterator(inputs.end())),
        inputs_(std::ssize(slots_)),
        program_(program),
        overlaps_(every_step_launches()) {}

  std::vector<Tensor> run() {
    const auto steps = static_cast<int>(next());
    for (int index = 0; index < steps; ++index) {
      run_step(Overlap{}.step(index, steps));
      for (int64_t freed = next(); freed > 0; --freed) slot(next()).reset();
    }
    std::vector<Tensor> results;
    for (OptionalTensor& tensor : std::span(slots_).subspan(inputs_)) {
      if (tensor) results.push_back(*std::move(tensor));
    }
    return results;
  }

 private:
  [[noreturn]] static void refuse() { throw std::runtime_error("program is not that of a chain"); }

  /// A step that is empty, or on another device, would leave the kernel before it exposed.
  [[nodiscard]] bool every_step_launches() const {
    return std::ranges::all_of(slots_, [&](const OptionalTensor& input) {
      return input->numel() > 0 && input->is_cuda() &&
             input->get_device_index() == slots_.front()->get_device_index();
    });
  }

  int64_t next() {
    if (program_.empty()) refuse();
    const int64_t word = program_.front();
    program_ = program_.subspan(1);
    return word;
  }

  OptionalTensor& slot(int64_t index) {
    if (index < 0 || index >= std::ssize(slots_) || !slots_[index]) refuse();
    return slots_[index];
  }

  int64_t read(Type<int64_t> /*type*/) { return next(); }
  double read(Type<double> /*type*/) { return std::bit_cast<double>(next()); }

  Tensor read(Type<Tensor> /*type*/) {
    const int64_t index = next();
    const int64_t first = next();
    const int64_t width = next();
    if (width == 0) refuse();
    reads_result_ = index >= inputs_;
    Tensor tensor = slot(index).value();
    return width < 0 ? tensor : torch::stable::narrow(tensor, -1, first, width);
  }

  template <class T>
  std::optional<T> read(Type<std::optional<T>> /*type*/) {
    return next() != 0 ? std::optional(read(Type<T>{})) : std::nullopt;
  }

  /// The arguments at the `weights` positions may load before the op's wait, unless a step wrote
  /// them.
  template <class Result, class... Parameters>
  Result call(Result (*op)(Parameters...), std::initializer_list<int> weights, Overlap overlap) {
    int position = 0;
    const auto argument = [&](auto type) {
      reads_result_ = false;
      auto value = read(type);
      if (std::ranges::count(weights, position++) > 0 && reads_result_)
        overlap.early_weights = false;
      return value;
    };
    std::tuple<std::decay_t<Parameters>...> arguments{
        argument(Type<std::decay_t<Parameters>>{})...};
    int64_t& flags = std::get<sizeof...(Parameters) - 1>(arguments);
    flags &= ~(kEarlyWeights | kEarlySuccessor);
    if (overlaps_ && overlap.early_weights) flags |= kEarlyWeights;
    if (overlaps_ && overlap.early_successor) flags |= kEarlySuccessor;
    return std::apply(op, arguments);
  }

  void run_step(Overlap overlap) {
    switch (next()) {
      case kRowOp:
        std::ranges::move(call(row_op, {2}, overlap), std::back_inserter(slots_));
        return;
      case kBlockFp8Gemm:
        slots_.emplace_back(call(block_fp8_gemm, {2, 3}, overlap));
        return;
      case kBlockFp8Linear:
        slots_.emplace_back(call(block_fp8_linear, {1, 2}, overlap));
        return;
      case kWeightOnlyLinear:
        slots_.emplace_back(call(weight_only_linear, {1, 2}, overlap));
        return;
      case kScaledGemm:
        slots_.emplace_back(call(scaled_gemm, {3, 4}, overlap));
        return;
      case kScaledLinear:
        slots_.emplace_back(call(scaled_linear, {3, 4}, overlap));
        return;
      case kUnquantizedLinear:
        slots_.emplace_back(call(unquantized_linear, {1}, overlap));
        return;
      default:
        refuse();
    }
  }

  std::vector<OptionalTensor> slots_;
  int64_t inputs_;
  std::span<const int64_t> program_;
  bool overlaps_;
  bool reads_result_ = false;  ///< The last tensor read came from a step.
};

std::vector<Tensor> chain_op(std::vector<Tensor> inputs, const std::vector<int64_t>& program) {
  return Chain(std::move(inputs), program).run();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(quantern, m) {
  m.def("chain(Tensor[] inputs, int[] program) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(quantern, CompositeExplicitAutograd, m) {
  m.impl("chain", TORCH_BOX(&chain_op));
}

}  // namespace quantern::binding
