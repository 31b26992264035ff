// The MLA ops of torch.ops.quantern. python/quantern/_library.py has their fake-tensor rules.
#include "quantern/mla.h"

#include <torch/csrc/stable/library.h>

#include <string>
#include <tuple>

#include "gemm_call.h"
#include "ops.h"

namespace quantern::binding {
namespace {

MlaDecode decode_of(const Tensor& q_nope, const Tensor& q_pe, const Tensor& cache,
                    const OptionalTensor& cache_scale, const Tensor& page_table,
                    const Tensor& lengths, double softmax_scale, int64_t flags) {
  return {.q_nope = input_view("q_nope", q_nope),
          .q_pe = input_view("q_pe", q_pe),
          .cache = {input_view("cache", cache), scale_view("cache_scale", cache_scale)},
          .page_table = input_view("page_table", page_table),
          .lengths = input_view("lengths", lengths),
          .softmax_scale = static_cast<float>(softmax_scale),
          .causal = has(flags, kCausal)};
}

std::tuple<Tensor, Tensor> decode_op(const Tensor& q_nope, const Tensor& q_pe, const Tensor& cache,
                                     const OptionalTensor& cache_scale, const Tensor& page_table,
                                     const Tensor& lengths, double softmax_scale, int64_t flags) {
  MlaDecode call =
      decode_of(q_nope, q_pe, cache, cache_scale, page_table, lengths, softmax_scale, flags);
  TensorView heads = call.q_nope;
  heads.rank = std::max(heads.rank - 1, 1);
  Tensor lse =
      allocate(call.lse.emplace(rows_like(heads, heads.shape[heads.rank - 1], DType::kFloat32)));
  return {run_into_new_tensor(call, call.q_nope, kLatentWidth, call.q_nope.dtype, flags), lse};
}

void decode_out_op(const Tensor& out, const Tensor& lse, const Tensor& q_nope, const Tensor& q_pe,
                   const Tensor& cache, const OptionalTensor& cache_scale, const Tensor& page_table,
                   const Tensor& lengths, double softmax_scale, int64_t flags) {
  MlaDecode call =
      decode_of(q_nope, q_pe, cache, cache_scale, page_table, lengths, softmax_scale, flags);
  call.out = output_view("out", out);
  call.lse = output_view("lse", lse);
  run_with_workspace(call, flags);
}

void write_op(const Tensor& cache, const OptionalTensor& cache_scale, const Tensor& latent,
              const Tensor& rope, const Tensor& slots, int64_t flags) {
  MlaCacheWrite call{input_view("latent", latent),
                     input_view("rope", rope),
                     input_view("slots", slots),
                     {output_view("cache", cache), scale_view("cache_scale", cache_scale)}};
  const DeviceScope scope(call.latent.device);
  call.launch = launch_of(scope, flags);
  raise_on_failure(run(call));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(quantern, m) {
  const std::string arguments =
      "Tensor q_nope, Tensor q_pe, Tensor cache, Tensor? cache_scale, Tensor page_table,"
      " Tensor lengths, float softmax_scale, int flags";
  m.def(("mla_decode(" + arguments + ") -> (Tensor, Tensor)").c_str());
  m.def(("mla_decode_out(Tensor(a!) out, Tensor(b!) lse, " + arguments + ") -> ()").c_str());
  m.def(
      "write_mla_cache(Tensor(a!) cache, Tensor? cache_scale, Tensor latent, Tensor rope,"
      " Tensor slots, int flags) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(quantern, CompositeExplicitAutograd, m) {
  m.impl("mla_decode", TORCH_BOX(&decode_op));
  m.impl("mla_decode_out", TORCH_BOX(&decode_out_op));
  m.impl("write_mla_cache", TORCH_BOX(&write_op));
}

}  // namespace quantern::binding
