"""What the functions share in calling their ops: flags, and an optional `out`."""

from typing import Any

import torch
from torch import Tensor

from quantern import _flags, options
from quantern._gradients import call
from quantern._outputs import check_activation_dtype
from quantern.options import Overlap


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


def call_into(out: Tensor | None, op: Any, op_with_out: Any, *arguments: Any) -> Tensor:
    if out is None:
        result: Tensor = call(op, *arguments)
        return result
    call(op_with_out, out, *arguments)
    return out
