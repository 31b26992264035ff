"""The scaled and unquantized GEMMs as functions. docs/scaled.md has their contracts."""

import torch
from torch import Tensor

from quantern import _flags, _library
from quantern._calls import call_into, check_out_dtype, gemm_flags, output_flags
from quantern.options import Overlap

# Naming the overload saves its look-up in every eager call.
_gemm = _library.ops.scaled_gemm.default, _library.ops.scaled_gemm_out.default
_linear = _library.ops.scaled_linear.default, _library.ops.scaled_linear_out.default
_unquantized = _library.ops.linear.default, _library.ops.linear_out.default


def scaled_gemm(
    a: Tensor,
    a_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    a_zero_point: Tensor | None = None,
    weight_sums: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    overlap: Overlap = Overlap.NONE,
) -> Tensor:
    """Return `(a - a_zero_point) @ weight.T * a_scale * weight_scale + bias`, for FP8 or INT8.

    Each scale is one value, or one for each token or channel. Zero points need `weight_sums`.
    `out_dtype` is bfloat16 or float16; by default that of `out` or `bias`, or else bfloat16.
    """
    operands = (a, a_scale, a_zero_point, weight, weight_scale, weight_sums, bias)
    flags = gemm_flags(overlap) + output_flags(out_dtype, out, bias)
    return call_into(out, *_gemm, *operands, flags)


def scaled_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    input_scale: Tensor | None = None,
    input_zero_point: Tensor | None = None,
    weight_sums: Tensor | None = None,
    out: Tensor | None = None,
    overlap: Overlap = Overlap.NONE,
) -> Tensor:
    """Return the bits of `quantize_rows` then `scaled_gemm`, in the dtype of `x`.

    Without a static `input_scale` it quantizes per token, with zero points if given `weight_sums`.
    """
    operands = (x, input_scale, input_zero_point, weight, weight_scale, weight_sums, bias)
    return call_into(out, *_linear, *operands, gemm_flags(overlap))


def weight_sums(weight: Tensor) -> Tensor:
    """Return the sum of each row of INT8 codes, which zero points need."""
    if weight.dtype != torch.int8:
        raise ValueError(f"weight has dtype {weight.dtype}, expected torch.int8")
    # A sum widens all of its input first.
    return torch.cat([rows.sum(-1, dtype=torch.int32) for rows in weight.split(1024)])


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    overlap: Overlap = Overlap.NONE,
) -> Tensor:
    """Return `x @ weight.T + bias`, for BF16 or FP16. `out_dtype` is that of `x`, or float32."""
    if out_dtype not in (None, x.dtype, torch.float32):
        raise ValueError(f"out_dtype is {out_dtype}, expected {x.dtype} or torch.float32")
    check_out_dtype(out_dtype, out)
    wide = _flags.FLOAT32_OUTPUT if out is None and out_dtype == torch.float32 else 0
    return call_into(out, *_unquantized, x, weight, bias, gemm_flags(overlap) + wide)
