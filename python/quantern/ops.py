"""The ops as functions. docs/ops.md has their contracts."""

from typing import Literal

import torch
from torch import Tensor

from quantern import _library, options
from quantern.options import Overlap

ScaleLayout = Literal["row", "column", "column_padded"]

# Naming the overload saves its look-up in every eager call.
_quantize_group = _library.ops.quantize_group_fp8.default
_gemm = _library.ops.block_fp8_gemm.default
_linear = _library.ops.block_fp8_linear.default


def _flags(overlap: Overlap, power_of_two_scales: bool = False) -> int:
    if overlap & ~_library.OVERLAP:
        raise ValueError(f"overlap is {overlap}, expected a quantern.Overlap")
    flags = overlap + (_library.POWER_OF_TWO_SCALES if power_of_two_scales else 0)
    return flags + _library.BATCH_INVARIANT if options.is_batch_invariant() else flags


def quantize_group_fp8(
    x: Tensor,
    group_size: int = 128,
    *,
    scale_layout: ScaleLayout = "column",
    power_of_two_scales: bool = False,
    offset: int = 0,
    out: tuple[Tensor, Tensor] | None = None,
    overlap: Overlap = Overlap.NONE,
) -> tuple[Tensor, Tensor]:
    """Quantize each group along the last dimension of `x` to FP8; return codes and FP32 scales.

    `offset` is where column 0 lies within its group, for a shard of wider rows. With `out`, the
    strides of its scales take the place of `scale_layout`.
    """
    if scale_layout not in _library.SCALE_LAYOUTS:
        expected = ", ".join(_library.SCALE_LAYOUTS)
        raise ValueError(f"scale_layout is {scale_layout!r}, expected one of {expected}")
    flags = _flags(overlap, power_of_two_scales)
    if out is not None:
        _library.ops.quantize_group_fp8_out(*out, x, group_size, offset, flags)
        return out
    layout = _library.SCALE_LAYOUTS[scale_layout]
    codes, scales = _quantize_group(x, group_size, layout, offset, flags)
    return codes, scales


def quantize_block_fp8(
    weight: Tensor, *, power_of_two_scales: bool = False
) -> tuple[Tensor, Tensor]:
    """Quantize each 128x128 block of `weight` to FP8; return codes and FP32 scales."""
    flags = _flags(Overlap.NONE, power_of_two_scales)
    codes, scales = _library.ops.quantize_block_fp8(weight.detach(), flags)
    return codes, scales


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
    if out_dtype not in (None, torch.bfloat16, torch.float16):
        raise ValueError(f"out_dtype is {out_dtype}, expected torch.bfloat16 or torch.float16")
    operands = (a, a_scale, weight, weight_scale, bias, n_offset, k_offset)
    if out is None:
        if out_dtype is None and bias is not None:
            out_dtype = bias.dtype
        float16 = _library.FLOAT16_OUTPUT if out_dtype == torch.float16 else 0
        result: Tensor = _gemm(*operands, _flags(overlap) + float16)
        return result
    if out_dtype not in (None, out.dtype):
        raise ValueError(f"out has dtype {out.dtype}, expected out_dtype, {out_dtype}")
    _library.ops.block_fp8_gemm_out(out, *operands, _flags(overlap))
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
    flags = _flags(overlap, power_of_two_scales)
    if out is None:
        result: Tensor = _linear(x, weight, weight_scale, bias, n_offset, k_offset, flags)
        return result
    _library.ops.block_fp8_linear_out(out, x, weight, weight_scale, bias, n_offset, k_offset, flags)
    return out
