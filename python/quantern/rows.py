"""The row ops as functions: a prologue, a quantizer or both, in one pass over each row.

Without a quantizer they return a tensor. With one they return its codes and scales, and then its
zero points if it has any. `out` holds what would be allocated. docs/row-ops.md has their contracts.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from quantern import _flags, _library
from quantern._gradients import call
from quantern._outputs import BLOCK, output_dtypes
from quantern.options import Overlap
from quantern.quantizers import PerGroup, PerToken, Quantizer, ScaleLayout, group_extents

Outputs = Tensor | tuple[Tensor, ...]

# Naming the overload saves its look-up in every eager call.
_row_op = _library.ops.row_op.default
_row_op_residual = _library.ops.row_op_residual.default
_row_op_out = _library.ops.row_op_out.default
_dequantize = _library.ops.dequantize.default


def _written(out: Outputs, flags: int) -> list[Tensor]:
    """The core follows the dtypes of its outputs, so here they are held to the quantizer's."""
    dtypes = output_dtypes(flags)
    tensors = [out] if isinstance(out, Tensor) else list(out)
    if len(tensors) != max(len(dtypes), 1):
        raise ValueError(
            f"out has {len(tensors)} tensors, expected {', '.join(dtypes) or 'values'}"
        )
    for (name, dtype), tensor in zip(dtypes.items(), tensors, strict=False):
        if tensor.dtype != dtype:
            raise ValueError(f"{name} has dtype {tensor.dtype}, expected the quantizer's {dtype}")
    return tensors


def _run(
    x: Tensor,
    flags: int,
    quantizer: Quantizer | None,
    out: Outputs | None,
    overlap: Overlap,
    operand: Tensor | None = None,
    constant: float | None = None,
    block_size: int | None = None,
    residual: Tensor | None = None,
    up: Tensor | None = None,
) -> Outputs:
    given, zero_points, grid = None, None, (0, 0, 0)
    if quantizer is not None:
        if not isinstance(quantizer, Quantizer):
            raise ValueError(f"quantizer is {quantizer!r}, expected one such as PerGroup(128)")
        given, zero_points, grid = quantizer.given, quantizer.given_zero_points, quantizer.grid
        flags += quantizer.flags
    flags += _flags.of_overlap(overlap)
    arguments = (x, up, operand, constant, block_size, given, zero_points, *grid, flags)
    written: Sequence[Tensor]
    if out is not None:
        written = _written(out, flags)
        call(_row_op_out, *(*written, None, None)[:3], residual, *arguments)
    elif residual is not None:
        written = call(_row_op_residual, residual, *arguments)[
            : 3 if flags & _flags.ZERO_POINTS else 2
        ]
    else:
        written = call(_row_op, *arguments)
    if quantizer is None:
        return written[0]
    if flags & _flags.STATIC_SCALES and given is not None:
        return (written[0], given) if zero_points is None else (written[0], given, zero_points)
    return tuple(written)


def quantize_rows(
    x: Tensor, quantizer: Quantizer, *, out: Outputs | None = None, overlap: Overlap = Overlap.NONE
) -> Outputs:
    """Quantize `x`, with no prologue."""
    if quantizer is None:
        raise ValueError("quantizer is None, expected one such as PerGroup(128)")
    return _run(x, 0, quantizer, out, overlap)


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    unit_offset: bool = False,
    round_once: bool = False,
    quantizer: Quantizer | None = None,
    out: Outputs | None = None,
    overlap: Overlap = Overlap.NONE,
) -> Outputs:
    """Normalize each row by its root mean square, and multiply by `weight`.

    With `residual`, first add `x` to that in place, and normalize the sum. `unit_offset` multiplies
    by `1 + weight`, as Gemma does. That and `round_once` do not round before the weight.
    """
    flags = _flags.RMS_NORM + (_flags.UNIT_OFFSET if unit_offset else 0)
    flags += _flags.ROUND_ONCE if round_once else 0
    return _run(x, flags, quantizer, out, overlap, weight, eps, residual=residual)


def silu_mul(
    x: Tensor,
    *,
    up: Tensor | None = None,
    counts: Tensor | None = None,
    quantizer: Quantizer | None = None,
    out: Outputs | None = None,
    overlap: Overlap = Overlap.NONE,
) -> Outputs:
    """Return `silu(gate) * up`, for the two halves of each row, or for `x` and `up`.

    With INT32 `counts` [E] and `x` [E, M, 2K], only the first `counts[e]` rows of each expert are
    read and written.
    """
    return _run(x, _flags.SILU_MUL, quantizer, out, overlap, counts, up=up)


def gelu_mul(
    x: Tensor,
    approximate: Literal["none", "tanh"] = "none",
    *,
    up: Tensor | None = None,
    counts: Tensor | None = None,
    quantizer: Quantizer | None = None,
    out: Outputs | None = None,
    overlap: Overlap = Overlap.NONE,
) -> Outputs:
    """Return `gelu(gate, approximate) * up`, as `silu_mul` does."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}, expected 'none' or 'tanh'")
    flags = _flags.GELU_TANH_MUL if approximate == "tanh" else _flags.GELU_MUL
    return _run(x, flags, quantizer, out, overlap, counts, up=up)


def hadamard(
    x: Tensor,
    block_size: int | None = None,
    *,
    scale: float | None = None,
    quantizer: Quantizer | None = None,
    out: Outputs | None = None,
    overlap: Overlap = Overlap.NONE,
) -> Outputs:
    """Multiply each block of a row, by default the whole row, by a Hadamard matrix and `scale`.

    That is `1 / sqrt(block_size)` by default. Pass `out=x` to work in place.
    """
    return _run(x, _flags.HADAMARD, quantizer, out, overlap, None, scale, block_size)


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
    """`quantize_rows` with a `PerGroup` quantizer, which gives the input of `block_fp8_gemm`."""
    quantizer = PerGroup(
        group_size,
        scale_layout=scale_layout,
        power_of_two_scales=power_of_two_scales,
        offset=offset,
    )
    codes, scales = _run(x, 0, quantizer, out, overlap)
    return codes, scales


def quantize_block_fp8(
    weight: Tensor, *, power_of_two_scales: bool = False
) -> tuple[Tensor, Tensor]:
    """Quantize each 128x128 block of `weight` to FP8; return codes and FP32 scales."""
    blocks = Quantizer((BLOCK, BLOCK), torch.float8_e4m3fn, power_of_two_scales=power_of_two_scales)
    codes, scales = quantize_rows(weight.detach(), blocks)
    return codes, scales


def quantize_channels(
    weight: Tensor, dtype: torch.dtype = torch.float8_e4m3fn
) -> tuple[Tensor, Tensor]:
    """Quantize each row of `weight` to FP8 or INT8; return codes and FP32 scales [..., N, 1]."""
    codes, scales = quantize_rows(weight.detach(), PerToken(dtype))
    return codes, scales


def dequantize(
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    group_shape: tuple[int, int] | None = None,
    offset: int = 0,
    dtype: torch.dtype = torch.bfloat16,
    overlap: Overlap = Overlap.NONE,
) -> Tensor:
    """Return `(codes - zero_points) * scales`.

    Scales broadcast over the tensor, its rows or its columns, unless `group_shape` gives the rows
    and columns that share one, such as (1, 128) or (128, 128).
    """
    if dtype not in _flags.OUTPUT_DTYPES:
        raise ValueError(f"dtype is {dtype}, expected torch.bfloat16, float16 or float32")
    flags = _flags.OUTPUT_DTYPES[dtype] + _flags.of_overlap(overlap)
    out: Tensor = call(
        _dequantize, codes, scales, zero_points, *group_extents(group_shape), offset, flags
    )
    return out
