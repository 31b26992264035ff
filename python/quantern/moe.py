"""Mixtures of experts as functions. docs/moe.md has their contracts."""

import torch
from torch import Tensor

from quantern import _flags, _library
from quantern._calls import call_into, check_out_dtype, gemm_flags
from quantern._gradients import call
from quantern._outputs import check_activation_dtype
from quantern.options import Overlap

# Naming the overload saves its look-up in every eager call.
MOE = _library.ops.moe.default
_moe = MOE, _library.ops.moe_out.default
_grouped = _library.ops.grouped_gemm_out.default
_top_k = _library.ops.top_k.default

_SCORINGS = {"softmax": 0, "sigmoid": _flags.SIGMOID}


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    overlap: Overlap = Overlap.NONE,
) -> tuple[Tensor, Tensor]:
    """Return each token's int32 ids and FP32 weights, both [..., top_k], best first.

    `scoring` is softmax or sigmoid. `bias` adds to the scores only for choosing. Of `groups` equal
    runs of experts, only the best `top_groups` are chosen from. `scale` multiplies the weights.
    """
    if scoring not in _SCORINGS:
        raise ValueError(f"scoring is {scoring!r}, expected softmax or sigmoid")
    flags = (
        _flags.of_overlap(overlap) + _SCORINGS[scoring] + (_flags.RENORMALIZE if renormalize else 0)
    )
    weights, ids = call(_top_k, logits, bias, top_k, groups, top_groups, scale, flags)
    return ids, weights


def fp8_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    gate_up_scale: Tensor,
    down: Tensor,
    down_scale: Tensor,
    *,
    expert_map: Tensor | None = None,
    shared_experts: int = 0,
    intermediate_offset: int = 0,
    power_of_two_scales: bool = False,
    out: Tensor | None = None,
    overlap: Overlap = Overlap.NONE,
) -> Tensor:
    """Return the weighted sum of each token's SwiGLU experts, [E, 2I, H] and [E, H, I] in FP8.

    Their scales are for blocks of 128x128, or for channels. The last `shared_experts` take every
    token. `expert_map` gives each id's place among these experts, or -1.
    """
    experts = (gate_up, gate_up_scale, down, down_scale, expert_map, shared_experts)
    flags = gemm_flags(overlap, power_of_two_scales)
    return call_into(out, *_moe, x, topk_ids, topk_weights, *experts, [intermediate_offset], flags)


def _grouped_output(
    a: Tensor, weight: Tensor, out_dtype: torch.dtype | None, out: Tensor | None
) -> Tensor:
    check_out_dtype(out_dtype, out)
    if out is not None:
        return out
    check_activation_dtype("out_dtype is", out_dtype or torch.bfloat16)
    return a.new_empty((*a.shape[:-1], *weight.shape[1:2]), dtype=out_dtype or torch.bfloat16)


def grouped_gemm(
    a: Tensor,
    a_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    expert_ids: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    overlap: Overlap = Overlap.NONE,
) -> Tensor:
    """Multiply each row of `a` [M, K] by the block-FP8 `weight` [E, N, K] of its expert.

    Rows whose id names no expert, such as -1, are not written.
    """
    out = _grouped_output(a, weight, out_dtype, out)
    call(_grouped, out, a, a_scale, weight, weight_scale, expert_ids, 0, gemm_flags(overlap))
    return out


def masked_grouped_gemm(
    a: Tensor,
    a_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    masked_m: Tensor,
    *,
    expected_m: int = 0,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    overlap: Overlap = Overlap.NONE,
) -> Tensor:
    """Multiply the first `masked_m[e]` rows of each `a[e]` by `weight[e]`, and write no others.

    `expected_m` is a usual count, which selects a kernel and changes no result.
    """
    out = _grouped_output(a, weight, out_dtype, out)
    flags = gemm_flags(overlap) + _flags.MASKED
    call(_grouped, out, a, a_scale, weight, weight_scale, masked_m, expected_m, flags)
    return out
