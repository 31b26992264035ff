"""The block-FP8 GEMMs as functions. docs/ops.md has their contracts."""

import torch
from torch import Tensor

from quantern import _library
from quantern._calls import call_into, gemm_flags, output_flags
from quantern.options import Overlap

# Naming the overload saves its look-up in every eager call.
_gemm = _library.ops.block_fp8_gemm.default, _library.ops.block_fp8_gemm_out.default
_linear = _library.ops.block_fp8_linear.default, _library.ops.block_fp8_linear_out.default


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
    return call_into(out, *_gemm, *operands, flags)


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
    operands = (x, weight, weight_scale, bias, n_offset, k_offset)
    return call_into(out, *_linear, *operands, gemm_flags(overlap, power_of_two_scales))
