"""The block-FP8 GEMMs as functions. docs/ops.md has their contracts."""

import torch
from torch import Tensor

from quantern import _flags, _library, options
from quantern._gradients import call
from quantern._outputs import check_activation_dtype
from quantern.options import Overlap

# Naming the overload saves its look-up in every eager call.
_gemm = _library.ops.block_fp8_gemm.default
_linear = _library.ops.block_fp8_linear.default


def gemm_flags(overlap: Overlap, power_of_two_scales: bool = False) -> int:
    flags = _flags.of_overlap(overlap) + (_flags.POWER_OF_TWO_SCALES if power_of_two_scales else 0)
    return flags + _flags.BATCH_INVARIANT if options.is_batch_invariant() else flags


def check_out_dtype(out_dtype: torch.dtype | None, out: Tensor | None) -> None:
    if out is not None and out_dtype not in (None, out.dtype):
        raise ValueError(f"out has dtype {out.dtype}, expected out_dtype, {out_dtype}")


def output_flags(out_dtype: torch.dtype | None, out: Tensor | None, bias: Tensor | None) -> int:
    """For a GEMM of quantized input, which does not tell the output's dtype."""
    if out_dtype is not None:
        check_activation_dtype("out_dtype is", out_dtype)
    check_out_dtype(out_dtype, out)
    if out_dtype is None and bias is not None:
        out_dtype = bias.dtype
    return _flags.FLOAT16_OUTPUT if out_dtype == torch.float16 else 0


def block_fp8_gemm(
    a: Tensor,
    a_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    n_offset: int = 0,
    k_offset: int = 0,
    out: Tensor | None = None,
    overlap: Overlap = Overlap.NONE,
) -> Tensor:
    """Return `a @ weight.T + bias`, for FP8 operands with 1x128 and 128x128 scales.

    `out_dtype` is bfloat16 or float16; by default that of `out` or `bias`, or else bfloat16. The
    offsets are where a shard of a weight starts within its first scale block.
    """
    operands = (a, a_scale, weight, weight_scale, bias, n_offset, k_offset)
    flags = gemm_flags(overlap) + output_flags(out_dtype, out, bias)
    if out is None:
        result: Tensor = call(_gemm, *operands, flags)
        return result
    call(_library.ops.block_fp8_gemm_out.default, out, *operands, flags)
    return out


def block_fp8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    power_of_two_scales: bool = False,
    n_offset: int = 0,
    k_offset: int = 0,
    out: Tensor | None = None,
    overlap: Overlap = Overlap.NONE,
) -> Tensor:
    """Return the bits of `quantize_group_fp8` then `block_fp8_gemm`, in the dtype of `x`."""
    flags = gemm_flags(overlap, power_of_two_scales)
    if out is None:
        result: Tensor = call(_linear, x, weight, weight_scale, bias, n_offset, k_offset, flags)
        return result
    call(
        _library.ops.block_fp8_linear_out.default,
        out,
        x,
        weight,
        weight_scale,
        bias,
        n_offset,
        k_offset,
        flags,
    )
    return out
